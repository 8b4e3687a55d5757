import { memo } from "react";
import { useConnection, useTrait } from "../kernel/hooks";
import { counted, formatBytes, formatLarge } from "../text";
import { ReportLine } from "./Report";

const KERNEL = {
  live: null,
  busy: "Kernel busy",
  unreachable: "Kernel out of reach",
  none: "Read-only: no kernel",
  gone: "Read-only: the kernel has gone",
};

export const Footer = memo(function Footer({ layers }: { layers: number }) {
  const [{ report, params, flops }, { kernel }] = [useTrait("_edits"), useConnection()];
  return (
    <div className="regraft-footer">
      <span className="regraft-kernel" role="status" data-kernel={kernel}>
        {KERNEL[kernel]}
      </span>
      <span className="regraft-last" aria-live="polite">
        {report ? (
          <>
            <span title={report.title}>{report.title}</span> <ReportLine report={report} />
          </>
        ) : (
          `${counted(layers, "layer")}, ${counted(params, "parameter")}, ${formatLarge(flops)} FLOPs`
        )}
      </span>
      <MemoryBar />
    </div>
  );
});

function MemoryBar() {
  const memory = useTrait("_memory");
  if (memory.device === undefined) return null;
  const parts = (["live", "cached", "optimizer"] as const).map((name) => ({
    name,
    bytes: memory[`${name}_bytes`] ?? 0,
  }));
  return (
    <section className="regraft-memory" aria-label="Memory">
      <b>{memory.device}</b>
      <span className="regraft-bar">
        {parts.map(({ name, bytes }) => (
          <i key={name} data-part={name} style={{ flexGrow: bytes }} />
        ))}
      </span>
      {parts.map(({ name, bytes }) => (
        <span key={name}>
          <i data-part={name} /> {name} {formatBytes(bytes)}
        </span>
      ))}
    </section>
  );
}
