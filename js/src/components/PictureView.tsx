import { useLayoutEffect, useRef } from "react";
import type { Picture } from "../kernel/messages";
import { pixelsOf } from "../pixels";

interface Props {
  picture: Picture;
  /** Without one, it is decoration. */
  label?: string;
  pixels?: Uint8ClampedArray<ArrayBuffer>;
}

export function PictureView({ picture, label, pixels }: Props) {
  const canvas = useRef<HTMLCanvasElement>(null);
  const { width, height } = picture;
  useLayoutEffect(() => {
    canvas.current?.getContext("2d")?.putImageData(new ImageData(pixels ?? pixelsOf(picture), width, height), 0, 0);
  }, [picture, pixels, width, height]);
  return (
    <canvas
      ref={canvas}
      className="regraft-picture"
      data-thin={picture.channels === 1 && Math.max(width, height) > 4 * Math.min(width, height)}
      width={width}
      height={height}
      role="img"
      aria-label={label}
      aria-hidden={!label}
    />
  );
}
