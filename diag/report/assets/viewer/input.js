/** Drag to pan, Ctrl and the wheel to zoom, click to select. A plain wheel is left to the page. */
function followPointer(viewer, track) {
  const { canvas } = track;
  let drag = null;
  canvas.onpointerdown = (event) => {
    drag = { x: event.clientX, hasMoved: false };
    canvas.setPointerCapture(event.pointerId);
  };
  canvas.onpointermove = (event) => {
    if (drag && (drag.hasMoved ||= Math.abs(event.clientX - drag.x) > 3)) {
      viewer.pan((drag.x - event.clientX) / viewer.width);
      drag.x = event.clientX;
    }
    const found = drag ? null : track.at(event.offsetX, event.offsetY);
    canvas.style.cursor = found?.choice ? "pointer" : "grab";
    viewer.showTip(found?.tip, event);
  };
  canvas.onpointerup = (event) => {
    if (drag && !drag.hasMoved) {
      viewer.select(track.at(event.offsetX, event.offsetY)?.choice);
      viewer.uncover(event.clientY, canvas);
    }
    drag = null;
  };
  canvas.onpointercancel = () => (drag = null);
  canvas.onpointerleave = () => viewer.showTip();
  canvas.ondblclick = (event) => viewer.zoom(0.4, event.offsetX / viewer.width);
  const onWheel = (event) => {
    if (event.ctrlKey || event.metaKey)
      viewer.zoom(1.004 ** clamp(event.deltaY, -120, 120), event.offsetX / viewer.width);
    else if (event.shiftKey) viewer.pan((event.deltaX || event.deltaY) / viewer.width);
    else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) viewer.pan(event.deltaX / viewer.width);
    else return;
    event.preventDefault();
  };
  canvas.addEventListener("wheel", onWheel, { passive: false });
}

const KEYS = {
  w: (viewer) => viewer.zoom(0.7),
  s: (viewer) => viewer.zoom(1 / 0.7),
  a: (viewer) => viewer.pan(-0.15),
  d: (viewer) => viewer.pan(0.15),
  0: (viewer) => viewer.fit(),
  f: (viewer) => viewer.frameSelection(),
  n: (viewer) => viewer.chooseFinding((viewer.finding ?? -1) + 1),
  p: (viewer) => viewer.chooseFinding((viewer.finding ?? 0) - 1),
  ".": (viewer) => viewer.walk(1, 0),
  ",": (viewer) => viewer.walk(-1, 0),
  j: (viewer) => viewer.walk(0, 1),
  k: (viewer) => viewer.walk(0, -1),
  "/": (viewer) => viewer.part("search").focus(),
  escape: (viewer) => (viewer.selected ? viewer.select() : viewer.chooseFinding(null)),
};

function followKeys(viewer, listener) {
  listener.addEventListener("keydown", (event) => {
    const action = KEYS[event.key.toLowerCase()];
    const isTyping = event.target.matches("input[type=search], select, textarea");
    if (isTyping && event.key === "Escape") viewer.part("timeline").focus();
    else if (isTyping || !action || event.ctrlKey || event.metaKey || event.altKey) return;
    else action(viewer);
    event.preventDefault();
    event.stopPropagation();
  });
}

function wireControls(viewer) {
  const on = (name, type, action) => viewer.part(name)?.addEventListener(type, (event) => action(event.target, event));
  on("zoom-in", "click", () => viewer.zoom(0.5));
  on("zoom-out", "click", () => viewer.zoom(2));
  on("fit", "click", () => viewer.fit());
  on("axis", "change", ({ value }) => viewer.setAxis(value === "steps"));
  on("search", "input", ({ value }) => viewer.setFilter({ query: value.trim().toLowerCase() }));
  on("search", "keydown", (_, event) => event.key === "Enter" && viewer.nextMatch(event.shiftKey ? -1 : 1));
  on("device", "change", ({ value }) => viewer.setFilter({ device: value }));
  on("stack", "change", ({ value }) => viewer.setFilter({ stack: value }));
  viewer.cards.slice(0, viewer.data.evidence.length).forEach((card, index) => {
    card.addEventListener("click", ({ target }) => {
      if (String(getSelection()) && !target.matches("button")) return; // the reader is copying text
      viewer.chooseFinding(index);
      if (target.matches("button")) viewer.part("toolbar").scrollIntoView({ block: "nearest" });
    });
  });
}

function wireCopy(root) {
  const button = root.querySelector("[data-part=copy]");
  const words = button.textContent;
  button.onclick = async () => {
    button.textContent = (await copyText(root.querySelector("[data-part=markdown]")))
      ? "Copied"
      : "Copy it from the box";
    setTimeout(() => (button.textContent = words), 2000);
  };
}
