class AddressesTrack extends Track {
  height = 150;

  constructor(viewer, parent, chooser) {
    super(viewer, parent, "Offsets within one buffer over time");
    this.chooser = chooser;
    [this.space] = this.data.spaces;
    chooser.append(...this.data.spaces.map((space) => element("option", {}, `${space.name}, ${size(space.nbytes)}`)));
    chooser.onchange = () => {
      this.space = this.data.spaces[chooser.selectedIndex];
      viewer.redraw();
    };
  }

  /** Turn to one of these buffers, if any is used in parts. */
  follow(buffers) {
    const at = this.data.spaces.findIndex((space) => buffers.includes(space.buffer));
    if (at >= 0) this.space = this.data.spaces[(this.chooser.selectedIndex = at)];
  }

  /** Whether an offending access is to a buffer with declared parts. */
  showsFault(evidence) {
    const isHit = (space) => evidence?.spots.some(({ offends, touch }) => offends && touch?.[0] === space.buffer);
    return this.data.spaces.some((space) => isHit(space) && space.pieces.some((piece) => piece.generation >= 0));
  }

  paint() {
    const { viewer, space } = this;
    const { ink, alarm } = viewer.theme;
    const [y, rule] = this.byteScale(Math.max(space.nbytes, 1));
    const [start, end] = viewer.times();
    const extent = (low, high) => [y(high), Math.max(y(low) - y(high) - 1, 1)];
    const bar = viewer.bars.get(space.buffer);
    if (bar) {
      const [left, right] = this.span(bar.start, bar.end);
      this.box(left, y(space.nbytes), right - left, y(0) - y(space.nbytes), ink, 0.06);
    }
    for (const piece of space.pieces) {
      if (piece.end < start || piece.start > end) continue;
      const [[left, right], [top, height]] = [this.span(piece.start, piece.end), extent(piece.low, piece.high)];
      this.box(left, top, Math.max(right - left - 1, 2), height, viewer.colour(piece.generation), 0.55);
      if (piece.generation >= 0 && right - left > 90 && height > 13) {
        Object.assign(this.pen, { fillStyle: ink }).fillText(
          `generation ${piece.generation}`,
          Math.max(left, 50) + 5,
          top + 8,
        );
      }
      this.targets.push({ x: left, y: top, width: right - left, height, piece });
    }
    for (const work of bar?.accesses ?? []) {
      if (work.time < start || work.time > end) continue;
      for (const [touches, verb] of [
        [work.reads, "reads"],
        [work.writes, "writes"],
      ]) {
        for (const [id, low, high] of touches) {
          if (id !== space.buffer) continue;
          const [x, [top, height]] = [viewer.x(work.time), extent(low, high)];
          this.box(x, top, verb === "writes" ? 2 : 1, height, ink, verb === "writes" ? 0.7 : 0.35);
          this.targets.push({
            x,
            y: top,
            width: 2,
            height,
            work,
            words: `${verb} bytes ${number(low)} to ${number(high)}`,
          });
        }
      }
    }
    rule();
    this.spots(({ touch, time, offends }) => {
      if (touch?.[0] !== space.buffer) return NaN;
      const [top, height] = extent(touch[1], touch[2]);
      this.box(viewer.x(time) - 1, top, 3, height, offends ? alarm : ink);
      return top + height / 2;
    });
  }

  describe({ piece, work, words }) {
    const { viewer } = this;
    if (work) return { tip: `${work.name} ${words}\n${viewer.cite(work.site)}`, choice: { work } };
    const what = piece.generation < 0 ? "a view, until its last use" : `generation ${piece.generation}`;
    const bar = viewer.bars.get(this.space.buffer);
    const tip = `${piece.array}, ${what}\nbytes ${number(piece.low)} to ${number(piece.high)}\n${viewer.cite(piece.site)}`;
    return { tip, choice: bar && { bar } };
  }
}
