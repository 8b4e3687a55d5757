// The page's side of benchmarks/page.py. It watches from outside, through the DOM and the kernel's socket.
{
  const messages = [];
  const textOf = (data) => (typeof data === "string" ? data : new TextDecoder().decode(data));
  /** The request of the click that is being timed: its type, its id once it is sent, and who waits for the answer. */
  let awaited = null;
  window.WebSocket = class extends WebSocket {
    constructor(...given) {
      super(...given);
      this.addEventListener("message", ({ data, timeStamp }) => {
        messages.push({ at: timeStamp, size: data.byteLength ?? data.length });
        if (awaited?.id && (data.byteLength ?? data.length) < 5000 && textOf(data).includes(awaited.id))
          awaited.heard();
      });
    }
    send(data) {
      if (awaited && !awaited.id) awaited.id = textOf(data).match(`"id":"(\\w+)","type":"${awaited.type}"`)?.[1];
      super.send(data);
    }
  };

  const frame = () => new Promise(requestAnimationFrame);
  // A task that is queued in a frame's callback runs once that frame has been painted.
  const painted = () => frame().then(() => new Promise((resolve) => setTimeout(() => resolve(performance.now()))));
  const until = (condition) =>
    new Promise((resolve) => {
      const observer = new MutationObserver(() => {
        if (!condition()) return;
        observer.disconnect();
        resolve();
      });
      observer.observe(document.body, { childList: true, subtree: true, attributes: true });
    });
  const drawn = () =>
    [...document.querySelectorAll(".regraft [data-item], .regraft-minimap path")]
      .map((node) => `${node.ariaLabel} ${node.ariaPressed} ${node.getAttribute("d")}`)
      .join();
  const isSettled = () => !document.querySelector(".regraft [data-doing]");
  const settled = () => isSettled() || until(isSettled);

  window.bench = {
    async awaitPaint() {
      this.firstPaint = null;
      messages.length = 0;
      await until(() => document.querySelector(".regraft [data-layer]"));
      const end = await painted();
      this.firstPaint = end - messages.find(({ size }) => size > 100_000).at;
    },
    /** From the next click to the first repaint of the graph, and to the first after the answer to its request. */
    async timeClick(type) {
      this.click = null;
      const before = drawn();
      let start;
      addEventListener("pointerdown", (event) => (start = event.timeStamp), { once: true, capture: true });
      const first = until(() => start && drawn() !== before).then(painted);
      const answered = type && new Promise((heard) => (awaited = { type, heard })).then(settled).then(painted);
      this.click = (await Promise.all([first, answered ?? first])).map((end) => end - start);
    },
    /** Frames a second while dragging 30 pixels a frame, turning round every so many frames. */
    async pan(stretch) {
      const pane = document.querySelector(".regraft-pane");
      const { left, top } = pane.getBoundingClientRect();
      const mouse = (target, type, y) =>
        target.dispatchEvent(new MouseEvent(type, { bubbles: true, view: window, clientX: left + 9, clientY: y }));
      const [frames, start] = [300, await frame()];
      mouse(pane, "mousedown", top);
      for (let count = 1, y = top; count <= frames; count++) {
        y += Math.ceil(count / stretch) % 2 ? -30 : 30;
        mouse(window, "mousemove", y);
        await frame();
      }
      mouse(window, "mouseup", top);
      return (1000 * frames) / (performance.now() - start);
    },
    countMessages() {
      messages.length = 0;
    },
    busiestSecond() {
      const seconds = messages.map(({ at }) => messages.filter((each) => each.at >= at && each.at < at + 1000));
      const bytes = (second) => second.reduce((sum, { size }) => sum + size, 0);
      return [Math.max(...seconds.map(({ length }) => length)), Math.max(...seconds.map(bytes))];
    },
  };
}
