import { type CSSProperties, memo } from "react";
import { PictureView } from "../components/PictureView";
import type { Change } from "../graph/changes";
import type { Item } from "../graph/groups";
import { isInput, type Layer } from "../graph/layers";
import type { Placed } from "../graph/layout";
import type { Health, Picture, ProblemView } from "../kernel/messages";
import { counted, formatCount, formatLarge, formatShape, formatShare, formatShort } from "../text";
import type { Painter } from "./colours";

export interface NodeEvents {
  pick: (item: Item, extend: boolean, byPointer: boolean) => void;
  fold: (item: Item, open: boolean) => void;
  makeOutput: (path: string) => void;
}

interface Props {
  placed: Placed;
  selected: boolean;
  /** The one node that Tab stops at. */
  current: boolean;
  targeted: boolean;
  editable: boolean;
  change: Change | undefined;
  /** What has been asked of the kernel for it, and is not yet done. */
  doing: string | undefined;
  problem: ProblemView | undefined;
  picture: Picture | undefined;
  health: Health | undefined;
  painter: Painter;
  events: NodeEvents;
}

export const Node = memo(function Node(props: Props) {
  const { placed, selected, current, targeted, editable, change, problem, picture, health, painter, events } = props;
  const doing = placed.open && !placed.item.layer ? undefined : props.doing;
  const { item, open, x: left, y: top, width, height } = placed;
  const { colour, tint, text: measured } = painter.paint(item);
  const style = { left, top, width, height, "--rg-kind": colour, "--rg-fill": open ? 0 : tint } as CSSProperties;
  if (item.kind === "output") {
    return (
      <div className="regraft-output" style={style} data-output={item.label} data-targeted={targeted}>
        output
      </div>
    );
  }
  if (item.kind === "step") {
    return (
      <div className="regraft-step" style={style} data-step={item.label} title={item.label}>
        {item.label}
      </div>
    );
  }
  const { layer, members, label } = item;
  const type = typeOf(item);
  const shapes = members.at(-1)?.shapes.map(formatShape).join(" ") || (layer?.block ? "" : "(?)");
  const params = members.reduce((sum, member) => sum + member.params, 0);
  const size = measured ?? (params > 0 && `${params < 1e5 ? formatCount(params) : formatLarge(params)} params`);
  const frozen =
    members.some((member) => member.frozen) && members.every((member) => member.frozen || member.params === 0);
  const partly = !frozen && layer?.wiring && hasFrozen(layer) && "partly frozen";
  const folds = item.children.length > 0;
  const shared = layer && layer.calls > 1 && `used ${layer.calls} times`;
  const facts = [
    type,
    shapes && `output ${shapes}`,
    counted(params, "parameter"),
    measured,
    shared,
    frozen ? "frozen" : partly,
    doing ?? change,
    problem?.text,
  ];
  return (
    <div
      className={open ? "regraft-frame" : "regraft-node"}
      style={style}
      data-is={item.kind}
      data-folded={folds && !open}
      data-problem={Boolean(problem)}
      data-targeted={targeted}
    >
      <button
        type="button"
        className="regraft-layer"
        data-item={item.id}
        data-layer={layer?.path}
        data-tinted={tint > 0 && !open}
        data-change={open ? undefined : change}
        data-doing={doing}
        tabIndex={current ? 0 : -1}
        aria-pressed={selected}
        aria-label={`${layer?.path ?? label}, ${facts.filter(Boolean).join(", ")}`}
        title={`${label}: ${type} ${shapes}`}
        onClick={(event) => {
          event.currentTarget.focus({ preventScroll: true }); // Safari does not focus a button on a click.
          events.pick(item, event.shiftKey || event.ctrlKey || event.metaKey, event.detail > 0);
        }}
        onDoubleClick={() => folds && events.fold(item, !open)}
      >
        {picture && !open && <PictureView picture={picture} />}
        <span className="regraft-lines">
          <strong>{label}</strong>
          <small>{type}</small>
          {!open &&
            (health && (health.gradient_norm ?? health.dead_share) !== null ? (
              <Gradient health={health} />
            ) : (
              <Shapes text={shapes} />
            ))}
          {!open && size && <small data-measured={measured ? true : undefined}>{size}</small>}
        </span>
        <span className="regraft-tags">
          {shared && <em data-tag="shared">{shared}</em>}
          {frozen && <em data-tag="frozen">frozen</em>}
          {partly && !open && <em data-tag="frozen">{partly}</em>}
          {doing && <em data-tag="doing">{doing}…</em>}
          {change && !open && !doing && <em data-tag={change}>{change}</em>}
        </span>
      </button>
      {folds && (
        <button
          type="button"
          className="regraft-fold"
          tabIndex={current ? 0 : -1}
          aria-expanded={open}
          aria-label={`${open ? "Fold" : "Unfold"} ${label}`}
          onClick={() => events.fold(item, !open)}
        >
          {open ? "−" : "+"}
        </button>
      )}
      {editable && !open && !layer?.block && (
        <span className="regraft-port" data-port={item.id} title="Drag to a layer, or to an empty place" />
      )}
      {problem && !open && (
        <span className="regraft-problem" title={problem.text}>
          <span>{problem.text}</span>
          {problem.kind === "unused" && layer && !isInput(layer) && editable && (
            <button type="button" tabIndex={current ? 0 : -1} onClick={() => events.makeOutput(layer.path)}>
              Make it an output
            </button>
          )}
        </span>
      )}
    </div>
  );
});

/** From afar, there is no room for the batch axis. */
function Shapes({ text }: { text: string }) {
  const parts = text.split(/(?<=\()(None, )/);
  return (
    <span>
      {parts.map((part, index) =>
        index % 2 ? (
          <span key={index} className="regraft-batch">
            {part}
          </span>
        ) : (
          part
        ),
      )}
    </span>
  );
}

const hasFrozen = ({ inner, frozen, params }: Layer): boolean =>
  (frozen && params > 0) || Boolean(inner?.layers.some(hasFrozen));

function typeOf({ kind, layer, members, children, repeats }: Item): string {
  if (layer)
    return layer.inner && !layer.wiring
      ? `model of ${layer.inner.layers.length - layer.inner.inputs.length}`
      : layer.type;
  if (kind === "block") return counted(members.length, "layer");
  const [first] = children;
  if (children.length === repeats && first?.layer) return `${repeats} × ${first.layer.type}`;
  return `${counted(repeats, "block")}, ${counted(members.length, "layer")}`;
}

/** The bar runs from 1e-6 to 10 in powers of ten, so that a vanishing gradient shows as a slope down the graph. */
function Gradient({ health: { gradient_norm: norm, dead_share: dead } }: { health: Health }) {
  const share = norm ? Math.min(1, Math.max(0.02, (Math.log10(norm) + 6) / 7)) : 0;
  return (
    <span className="regraft-gradient" style={{ "--rg-share": formatShare(share) } as CSSProperties}>
      <span>{norm === null ? "" : `gradient ${formatShort(norm)}`}</span>
      {dead !== null && <small>{formatShare(dead)} dead</small>}
    </span>
  );
}
