// The canvas: zooming, moving, and finding the pixel under the pointer.

class Stage {
  // `onPoint` gets a pixel's column and row, which may lie outside the image.
  constructor(canvas, onPoint) {
    Object.assign(this, { canvas, onPoint, size: null, layers: [], zoom: 1, x: 0, y: 0, marked: false });
    new ResizeObserver(() => this.draw()).observe(canvas);
    canvas.addEventListener("wheel", (event) => {
      event.preventDefault();
      this.zoomBy(event.deltaY < 0 ? 1.25 : 0.8, event.offsetX, event.offsetY);
    });
    canvas.addEventListener("pointerdown", (event) => canvas.setPointerCapture(event.pointerId));
    canvas.addEventListener("pointermove", (event) => {
      if (event.buttons) this.moveBy(-event.movementX, -event.movementY);
      this.point(event.offsetX, event.offsetY, false);
    });
    canvas.addEventListener("dblclick", () => this.fit());
  }

  // Screen pixels for each pixel of the image. `x` and `y` are the image's point in the middle of the screen.
  get scale() {
    const { clientWidth, clientHeight } = this.canvas;
    return this.zoom * Math.min(clientWidth / this.size.width, clientHeight / this.size.height);
  }

  toImage(left, top) {
    const { clientWidth, clientHeight } = this.canvas;
    return [this.x + (left - clientWidth / 2) / this.scale, this.y + (top - clientHeight / 2) / this.scale];
  }

  // Each layer is a picture and its opacity. The view stays while images have one size, for comparing them.
  show(size, layers) {
    const resized = size.width !== this.size?.width || size.height !== this.size?.height;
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
    this.zoom = Math.min(Math.max(this.zoom * factor, 1), 256);
    const after = this.toImage(left, top);
    this.moveBy((before[0] - after[0]) * this.scale, (before[1] - after[1]) * this.scale);
  }

  moveBy(right, down) {
    if (!this.size) return;
    this.x = Math.min(Math.max(this.x + right / this.scale, 0), this.size.width - 0.5);
    this.y = Math.min(Math.max(this.y + down / this.scale, 0), this.size.height - 0.5);
    this.draw();
  }

  // From the keyboard, the pointer is a mark in the middle.
  point(left = this.canvas.clientWidth / 2, top = this.canvas.clientHeight / 2, marked = true) {
    if (!this.size) return;
    if (marked !== this.marked) Object.assign(this, { marked }).draw();
    this.onPoint(...this.toImage(left, top).map(Math.floor));
  }

  draw() {
    const { clientWidth: width, clientHeight: height } = this.canvas;
    Object.assign(this.canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
    if (!this.size) return;
    const context = this.canvas.getContext("2d"), scale = this.scale;
    context.scale(devicePixelRatio, devicePixelRatio);
    context.translate(width / 2, height / 2);
    context.imageSmoothingEnabled = scale < 1;
    for (const [picture, opacity] of this.layers) {
      context.globalAlpha = opacity;
      context.drawImage(picture, -this.x * scale, -this.y * scale, picture.width * scale, picture.height * scale);
    }
    context.globalAlpha = 1;
    for (const [colour, side] of this.marked ? [["#000", 12], ["#fff", 10]] : []) {
      context.strokeStyle = colour;
      context.strokeRect(-side / 2, -side / 2, side, side);
    }
  }
}
