/** Where layers and links go, from top to bottom. */

import dagre from "@dagrejs/dagre";
import type { Graph, Link } from "./graph";

export interface Point {
  x: number;
  y: number;
}
export interface Size {
  width: number;
  height: number;
}
export interface Route extends Link {
  points: Point[];
  middle: Point;
}
export interface Layout extends Size {
  /** Top left corners, by `layerId` and `outputId`. */
  corners: Map<string, Point>;
  routes: Route[];
}

export const LAYER: Size = { width: 280, height: 48 };
export const OUTPUT: Size = { width: 70, height: 20 };

export const layerId = (name: string) => `layer-${encodeURIComponent(name)}`;
export const outputId = (name: string) => `output-${encodeURIComponent(name)}`;
export const targetId = ({ from, to }: Link) => (to === null ? outputId(from) : layerId(to));

export function layOut({ layers, links }: Graph): Layout {
  const graph = new dagre.graphlib.Graph();
  graph.setGraph({ ranksep: 14, nodesep: 30, edgesep: 30, ranker: "tight-tree" });
  for (const { name } of layers) graph.setNode(layerId(name), { ...LAYER });
  for (const link of links) {
    if (link.to === null) graph.setNode(targetId(link), { ...OUTPUT });
    graph.setEdge(layerId(link.from), targetId(link), { width: 20, height: 20, labelpos: "c" });
  }
  dagre.layout(graph);

  const corners = new Map<string, Point>();
  for (const id of graph.nodes()) {
    const { x, y, width, height } = graph.node(id);
    corners.set(id, { x: x - width / 2, y: y - height / 2 });
  }
  const routes = links.map((link) => {
    const [from, to] = [graph.node(layerId(link.from)), graph.node(targetId(link))];
    const { x, y, points } = graph.edge(layerId(link.from), targetId(link));
    const ends = (node: Point & Size, toward: Point, side: number) => ({
      x: Math.min(Math.max(toward.x, node.x - node.width / 3), node.x + node.width / 3),
      y: node.y + (side * node.height) / 2,
    });
    const inner: Point[] = points.slice(1, -1);
    const [first = to, last = from] = [inner[0], inner.at(-1)];
    return { ...link, points: [ends(from, first, 1), ...inner, ends(to, last, -1)], middle: { x, y } };
  });
  const { width = 0, height = 0 } = graph.graph();
  return { corners, routes, width, height };
}

/** An SVG path that passes each point going straight down. */
export function pathThrough(points: Point[]): string {
  const steps = points.map(({ x, y }, index) => {
    const last = points[index - 1];
    return last ? `C${last.x},${(last.y + y) / 2} ${x},${(last.y + y) / 2} ${x},${y}` : `M${x},${y}`;
  });
  return steps.join(" ");
}

/** Shows the whole graph if it stays readable, and otherwise its top. */
export function framing(graph: Size, view: Size): Point & { zoom: number } {
  const margin = 14;
  const fits = Math.min((view.width - 2 * margin) / graph.width, (view.height - 2 * margin) / graph.height);
  const zoom = Math.min(1, Math.max(0.6, fits));
  return {
    x: (view.width - graph.width * zoom) / 2,
    y: Math.max(margin, (view.height - graph.height * zoom) / 2),
    zoom,
  };
}
