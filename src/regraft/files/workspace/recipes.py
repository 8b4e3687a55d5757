"""Compile settings in a workspace, and the names that inputs and outputs have had, which data may still go by."""

from dataclasses import replace

from regraft.backend import backend
from regraft.data.ports import Port, Ports
from regraft.files.workspace.fields import damaged, field, typed
from regraft.files.workspace.graphs import Numbering, read_ends, write_ends
from regraft.files.workspace.objects import read_objects, write_objects
from regraft.graph.nests import leaves
from regraft.graph.shapes import CheckedGraph
from regraft.graph.structure import Json, Ref
from regraft.training.recipe import Recipe, compile_keywords


def write_recipe(recipe: Recipe, numbering: Numbering) -> Json:
    def write(ports: Ports) -> Json:
        each = [{"id": numbering.in_file(port.number), "names": port.names} for port in ports.each]
        return {"ends": write_ends(ports.structure), "each": each, "earlier": list(map(write, ports.earlier))}

    return {
        "backend": backend.name,
        "arguments": {key: write_objects(value, key) for key, value in recipe.given.items()},
        "given_for": recipe.given_for and write(recipe.given_for),
        "columns": [[numbering.in_file(number), names] for number, names in recipe.columns.items()],
        "lost_loss": recipe.lost_loss,
        "inputs": write(recipe.inputs),
        "outputs": write(recipe.outputs),
    }


def read_recipe(written: Json, checked: CheckedGraph, numbering: Numbering) -> Recipe:
    def read(ports: Json, present: Ports | None = None) -> Ports:
        structure, listed = read_ends(ports["ends"]), field(ports, "each", list)
        if len(listed) != len(list(leaves(structure, Ref))) or (present and structure != present.structure):
            raise damaged('"compile" and "config" disagree')
        each = []
        for place, port in enumerate(listed):
            names, number = [typed(name, str, "names") for name in port["names"]], numbering.here(port["id"])
            if present:
                now = present.each[place]
                each.append(Port(number, now.source, tuple(dict.fromkeys([*now.names, *names]))))
            else:
                each.append(Port(number, number, (names[0], *names[1:])))
        return Ports(structure, tuple(each), tuple(map(read, ports["earlier"])))

    given = {key: read_objects(value, key) for key, value in field(written, "arguments", dict).items()}
    if written["backend"] != backend.name:
        given.pop("jit_compile", None)  # Keras puts each backend's own choice in the place of "auto".
    plain = Recipe.of(checked)
    return replace(
        plain,
        inputs=read(written["inputs"], plain.inputs),
        outputs=read(written["outputs"], plain.outputs),
        columns={
            numbering.here(number): tuple(typed(name, str, "columns") for name in names)
            for number, names in written.get("columns", ())
        },
        lost_loss=typed(written.get("lost_loss", ""), str, "lost_loss"),
        given=compile_keywords((), given),
        given_for=written["given_for"] and read(written["given_for"]),
    )
