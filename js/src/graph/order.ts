/** Putting nodes in order, and cutting that order into stretches. Nodes are numbers here. */

export type Pair = [from: number, to: number];

/** Each node after all that it leads to. It does not recurse, since a chain can be thousands deep. */
function postorder(count: number, links: Pair[]): number[] {
  const onward: number[][] = Array.from({ length: count }, () => []);
  for (const [from, to] of links) onward[from]?.push(to);
  const [order, seen] = [[] as number[], new Set<number>()];
  for (let start = 0; start < count; start++) {
    const stack = seen.has(start) ? [] : [start];
    for (let node = stack.at(-1); node !== undefined; node = stack.at(-1)) {
      seen.add(node);
      const next = onward[node]?.find((each) => !seen.has(each));
      if (next === undefined) order.push(stack.pop() ?? node);
      else stack.push(next);
    }
  }
  return order;
}

/** Each node after those that feed it, and otherwise as given. A layer that is called twice can close a cycle. */
function inOrder(count: number, links: Pair[]): number[] {
  const finished = new Map(postorder(count, links).map((node, index) => [node, index]));
  const acyclic = links.filter(([from, to]) => (finished.get(from) ?? 0) > (finished.get(to) ?? 0));
  return postorder(
    count,
    acyclic.map(([from, to]) => [to, from]),
  );
}

/** For nodes that are in order: those that no link passes over. */
export function cutsOf(count: number, links: Pair[]): number[] {
  const reach = new Map<number, number>();
  for (const [from, to] of links) reach.set(from, Math.max(to, reach.get(from) ?? to));
  const cuts = [];
  for (let node = 0, farthest = reach.get(-1) ?? 0; node < count; node++) {
    if (farthest <= node) cuts.push(node);
    farthest = Math.max(farthest, reach.get(node) ?? node);
  }
  return cuts;
}

/** The nodes in order, and the links between their new numbers. */
export function sorted<Node>(nodes: Node[], links: Pair[]): { nodes: Node[]; links: Pair[] } {
  const order = inOrder(nodes.length, links);
  const place = new Map(order.map((node, index) => [node, index]));
  return {
    nodes: order.map((node) => nodes[node] as Node),
    links: links.map(([from, to]) => [place.get(from) ?? 0, place.get(to) ?? 0]),
  };
}
