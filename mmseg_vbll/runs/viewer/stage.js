// The canvas: zooming and moving by mouse, trackpad, fingers and keys, and finding the pixel that is pointed at.

// In screen pixels. A finger that moves less than this has tapped.
const TAP = 8;

class Stage {
  // From this scale on, the image's pixels are drawn as squares.
  smoothBelow = 1;

  // `onPoint` gets a pixel's column and row, which may lie outside the image, whenever the view or the probe changes.
  constructor(canvas, onPoint) {
    // The probe is `{mouse}` on the screen, `{tapped}` on the image, `{middle}` for the keyboard, or empty.
    Object.assign(this, { canvas, onPoint, size: null, layers: [], zoom: 1, x: 0, y: 0, probe: {}, held: new Map(), travel: 0 });
    new ResizeObserver(() => this.draw()).observe(canvas);
    canvas.addEventListener("wheel", (event) => this.onWheel(event));
    canvas.addEventListener("pointerdown", (event) => this.onDown(event));
    canvas.addEventListener("pointermove", (event) => this.onMove(event));
    for (const type of ["pointerup", "pointercancel"]) canvas.addEventListener(type, (event) => this.onUp(event));
    canvas.addEventListener("dblclick", () => this.onDoubleClick());
  }

  positionOf({ clientX, clientY }) {
    const { left, top } = this.canvas.getBoundingClientRect();
    return [clientX - left, clientY - top];
  }

  onDown(event) {
    this.canvas.setPointerCapture(event.pointerId);
    this.travel = this.held.size ? Infinity : 0;
    this.held.set(event.pointerId, this.positionOf(event));
  }

  onUp(event) {
    this.held.delete(event.pointerId);
    if (event.type === "pointercancel" || event.pointerType === "mouse" || this.travel >= TAP || !this.size) return;
    this.probe = { tapped: this.toImage(...this.positionOf(event)) };
    this.draw();
  }

  onDoubleClick() {
    this.fit();
  }

  // A wheel sends a few large steps, and a trackpad many small ones. Its pinch comes with Ctrl, and smaller still.
  onWheel(event) {
    event.preventDefault();
    const pixels = event.deltaY * (event.deltaMode ? 40 : 1);
    this.zoomBy(clamp(Math.exp(-pixels / (event.ctrlKey ? 100 : 450)), 0.8, 1.25), ...this.positionOf(event));
  }

  onMove(event) {
    const now = this.positionOf(event), before = this.held.get(event.pointerId), wasMarked = this.mark;
    if (event.pointerType === "mouse") this.probe = { mouse: now };
    if (!before) return wasMarked ? this.draw() : this.report();
    const distance = (a, b) => Math.hypot(a[0] - b[0], a[1] - b[1]);
    const other = [...this.held].find(([id]) => id !== event.pointerId)?.[1];
    this.held.set(event.pointerId, now);
    this.travel += distance(now, before);
    if (!other) return this.moveBy(before[0] - now[0], before[1] - now[1]);
    // One finger moves at a time, so the image stays put under the other.
    this.zoomBy(distance(now, other) / Math.max(distance(before, other), 1), ...other);
  }

  // Screen pixels for each pixel of the image. `x` and `y` are the image's point in the middle of the screen.
  get scale() {
    const { clientWidth, clientHeight } = this.canvas;
    return this.zoom * Math.min(clientWidth / this.size.width, clientHeight / this.size.height);
  }

  // The image's point that has a mark drawn on it, if any.
  get mark() {
    return this.probe.middle ? [this.x, this.y] : this.probe.tapped;
  }

  // The image's point that is pointed at, or one outside it.
  get point() {
    return this.mark ?? (this.probe.mouse ? this.toImage(...this.probe.mouse) : [-1, -1]);
  }

  toImage(left, top) {
    const { clientWidth, clientHeight } = this.canvas;
    return [this.x + (left - clientWidth / 2) / this.scale, this.y + (top - clientHeight / 2) / this.scale];
  }

  // Each layer is a picture, which is stretched to `size`, and its opacity. The view stays while images have one size, for comparing them.
  show(size, layers) {
    const resized = size?.width !== this.size?.width || size?.height !== this.size?.height;
    Object.assign(this, { size, layers });
    if (resized) this.fit();
    else this.draw();
  }

  fit() {
    if (this.size) Object.assign(this, { zoom: 1, x: this.size.width / 2, y: this.size.height / 2 });
    this.draw();
  }

  zoomBy(factor, left = this.canvas.clientWidth / 2, top = this.canvas.clientHeight / 2) {
    if (!this.size) return;
    const before = this.toImage(left, top);
    this.zoom = clamp(this.zoom * factor, 1, 256);
    const after = this.toImage(left, top);
    this.moveBy((before[0] - after[0]) * this.scale, (before[1] - after[1]) * this.scale);
  }

  moveBy(right, down) {
    if (!this.size) return;
    this.x = clamp(this.x + right / this.scale, 0, this.size.width - 0.5);
    this.y = clamp(this.y + down / this.scale, 0, this.size.height - 0.5);
    this.draw();
  }

  moveMarkBy(right, down) {
    this.probe = { middle: true };
    this.moveBy(right, down);
  }

  report() {
    if (this.size) this.onPoint(...this.point.map(Math.floor));
  }

  draw() {
    const { clientWidth: width, clientHeight: height } = this.canvas;
    const pixels = { width: Math.floor(width * devicePixelRatio), height: Math.floor(height * devicePixelRatio) };
    // Setting a canvas's size allocates it again.
    if (pixels.width !== this.canvas.width || pixels.height !== this.canvas.height) Object.assign(this.canvas, pixels);
    const context = this.canvas.getContext("2d");
    context.clearRect(0, 0, pixels.width, pixels.height);
    if (!this.size) return;
    const { scale } = this;
    context.save();
    context.scale(devicePixelRatio, devicePixelRatio);
    context.translate(width / 2 - this.x * scale, height / 2 - this.y * scale);
    context.imageSmoothingEnabled = scale < this.smoothBelow;
    for (const [picture, opacity] of this.layers) {
      context.globalAlpha = opacity;
      context.drawImage(picture, 0, 0, this.size.width * scale, this.size.height * scale);
    }
    context.globalAlpha = 1;
    this.decorate(context, scale);
    context.restore();
    this.report();
  }

  // Draws over the layers. The origin is the image's corner, and the unit is a pixel of the screen.
  decorate(context, scale) {
    const { mark } = this;
    for (const [colour, side] of mark ? [["#000", 12], ["#fff", 10]] : []) {
      context.strokeStyle = colour;
      context.strokeRect(mark[0] * scale - side / 2, mark[1] * scale - side / 2, side, side);
    }
  }
}

// By `event.key` in lower case.
const zoomKeys = (stage) => ({
  "+": () => stage.zoomBy(1.5),
  "=": () => stage.zoomBy(1.5),
  "-": () => stage.zoomBy(1 / 1.5),
  f: () => stage.fit(),
});
