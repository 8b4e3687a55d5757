"""The edits that change where tensors go, and no layer."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from regraft.errors import EditError, quoted
from regraft.graph.ends import continued, reach, trimmed, without_idle_inputs
from regraft.graph.names import find, relative, within
from regraft.graph.structure import Call, Graph, Ref
from regraft.graph.wiring import call_on


@dataclass(frozen=True)
class Connect:
    path: str
    inputs: tuple[str, ...]

    @property
    def action(self) -> str:
        return f'connect "{self.path}" to {quoted(self.inputs) or "nothing"}'

    def apply(self, graph: Graph) -> Graph:
        node = find(graph, self.path)
        for path in self.inputs:
            find(graph, path)
        if node.is_input:
            raise EditError(f'"{self.path}" is an input, so nothing can feed it.')
        if len(node.calls) > 1:
            raise EditError(f"{node.label} is called {len(node.calls)} times. Assign the config to rewire one call.")
        return within(graph, self.path, self._feed)

    def _feed(self, before: Graph, name: str) -> Graph:
        graph, refs = reach(before, relative(self.inputs, self.path))
        node = graph.nodes[name]
        old = node.calls[0]
        # Of a layer with several outputs, the one that it takes now.
        taken = {ref.layer: ref for ref in reversed(old.refs) if graph.nodes[ref.layer].inner is None}
        refs = [taken.get(ref.layer, ref) for ref in refs]
        call = old.with_operands(refs)
        if call is None:
            options = {key: value for key, value in old.kwargs.items() if not Call([value]).refs}
            call = Call(call_on(node, refs).args if refs else (), options)
        return trimmed(before, continued(graph.with_node(replace(node, calls=(call,))), refs))


@dataclass(frozen=True)
class SetOutputs:
    """`paths` is a mapping for a model that is to give a dict."""

    paths: tuple[str, ...] | Mapping[str, str]

    @property
    def action(self) -> str:
        return f"set the outputs to {quoted(self._layers) or 'nothing'}"

    @property
    def _layers(self) -> list[str]:
        return list(self.paths.values() if isinstance(self.paths, Mapping) else self.paths)

    def apply(self, before: Graph) -> Graph:
        graph, refs = reach(before, self._layers)
        if not refs:
            raise EditError("name at least one layer.")
        if twice := [path for path, ref in zip(self._layers, refs, strict=True) if refs.count(ref) > 1]:
            raise EditError(f'"{twice[0]}" would be an output twice. Name it once.')
        known = before.outputs.items() if isinstance(before.outputs, dict) else ()
        keys = {ref: key for key, ref in known if isinstance(ref, Ref)}
        outputs: object = refs if len(refs) > 1 else refs[0]
        if isinstance(self.paths, Mapping):
            if not all(isinstance(key, str) for key in self.paths):
                raise EditError("the keys of a dict of outputs must be text.")
            outputs = dict(zip(self.paths, refs, strict=True))
        elif keys.keys() & refs:
            names = [keys.get(ref, path.replace("/", "_")) for path, ref in zip(self.paths, refs, strict=True)]
            if len(set(names)) < len(names):
                raise EditError("two outputs would have the same key. Give a dict from keys to layers.")
            outputs = dict(zip(names, refs, strict=True))
        nodes = {
            name: replace(node, ends_branch=False) if node.ends_branch else node for name, node in graph.nodes.items()
        }
        return without_idle_inputs(before, trimmed(before, replace(graph, nodes=nodes, outputs=outputs)))
