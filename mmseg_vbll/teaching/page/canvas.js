// The shared stage with a brush: painting by mouse, pen or finger, and drawing outlines, marks and a question's cross.

// In the image's pixels, as the server limits them.
const RADIUS = { least: 0.5, most: 256 }, MOST_POINTS = 10000;

class PaintStage extends Stage {
  // `brush()` gives the `{colour, diameter}` on the screen, or null if a drag should move the image. The eraser's
  // colour is null. Marks have a canvas of their own, so that a growing stroke does not redraw the image.
  constructor(canvas, { marksCanvas, cursor, brush, onStroke, onPoint }) {
    super(canvas, onPoint);
    Object.assign(this, { marksCanvas, cursor, brush, onStroke, marks: [], stroke: null, outlines: null, cross: null, sawPen: false, smoothBelow: 24 });
    canvas.addEventListener("contextmenu", (event) => event.preventDefault());
    canvas.addEventListener("pointerleave", () => {
      this.probe = {};
      this.drawCursor();
      this.report();
    });
  }

  onDown(event) {
    const isFinger = event.pointerType === "touch";
    this.sawPen ||= event.pointerType === "pen";
    if (this.stroke) {
      // A hand that rests beside a pen does nothing. A second finger turns the first one's stroke into a pinch.
      if (!isFinger || !this.stroke.byFinger) return;
      this.held.set(this.stroke.pointer, this.stroke.position);
      this.cancelStroke();
    }
    const paints = event.button === 0 && !(isFinger && (this.sawPen || this.held.size));
    if (!paints || !this.size || !this.brush()) return super.onDown(event);
    this.held.clear();
    this.canvas.setPointerCapture(event.pointerId);
    this.beginStroke({ pointer: event.pointerId, byFinger: isFinger });
    this.extendStroke(this.positionOf(event));
  }

  onMove(event) {
    if (event.pointerId === this.stroke?.pointer) this.extendStroke(this.positionOf(event));
    else super.onMove(event);
    if (event.pointerType !== "touch") this.probe = { mouse: this.positionOf(event) };
    this.drawCursor();
  }

  onUp(event) {
    this.held.delete(event.pointerId);
    if (event.pointerId !== this.stroke?.pointer) return;
    if (event.type === "pointercancel") this.cancelStroke();
    else this.endStroke();
  }

  // Two quick clicks of the brush are two marks.
  onDoubleClick() {
    if (!this.brush()) this.fit();
  }

  beginStroke(source) {
    const { colour, diameter } = this.brush();
    this.stroke = { ...source, colour, points: [], radius: clamp(diameter / 2 / this.scale, RADIUS.least, RADIUS.most) };
  }

  extendStroke(position) {
    const { stroke } = this, last = stroke.position;
    if (stroke.points.length >= MOST_POINTS || (last && Math.hypot(position[0] - last[0], position[1] - last[1]) < 2)) return;
    stroke.position = position;
    stroke.points.push(this.toImage(...position).map((value) => Math.round(100 * value) / 100));
    this.drawMarks();
  }

  endStroke() {
    const { stroke, size } = this;
    this.stroke = null;
    if (stroke.points.some(([x, y]) => x >= 0 && x < size.width && y >= 0 && y < size.height)) this.onStroke(stroke);
    this.drawMarks();
  }

  cancelStroke() {
    if (!this.stroke) return;
    this.stroke = null;
    this.drawMarks();
  }

  // A click at the keyboard's pointer.
  clickAtMark() {
    if (!this.mark || !this.size || !this.brush()) return;
    this.beginStroke();
    this.stroke.points.push(this.mark);
    this.endStroke();
  }

  // Puts a point in the middle, with `span` pixels of the image across the shorter side.
  lookAt(x, y, span) {
    Object.assign(this, { x, y, zoom: 1 });
    this.zoom = clamp(Math.min(this.canvas.clientWidth, this.canvas.clientHeight) / span / this.scale, 1, 256);
    this.draw();
  }

  draw() {
    super.draw();
    this.drawMarks();
    this.drawCursor();
  }

  decorate(context, scale) {
    if (this.outlines) drawOutlines(context, this.outlines, scale * this.size.width, scale * this.size.height);
    if (this.cross) drawCross(context, this.cross.x * scale, this.cross.y * scale);
    super.decorate(context, scale);
  }

  // Most calls, such as that of each poll, change nothing.
  showMarks(marks) {
    const looks = (list) => JSON.stringify(list.map(({ key, colour, unsaved }) => [key, colour, Boolean(unsaved)]));
    if (looks(marks) === looks(this.marks)) return;
    this.marks = marks;
    this.drawMarks();
  }

  drawMarks() {
    const { marksCanvas, canvas: { width, height, clientWidth, clientHeight } } = this;
    if (marksCanvas.width !== width || marksCanvas.height !== height) Object.assign(marksCanvas, { width, height });
    const context = marksCanvas.getContext("2d");
    context.clearRect(0, 0, width, height);
    if (!this.size) return;
    const { scale } = this;
    context.save();
    context.scale(devicePixelRatio, devicePixelRatio);
    context.translate(clientWidth / 2 - this.x * scale, clientHeight / 2 - this.y * scale);
    context.beginPath();
    context.rect(0, 0, this.size.width * scale, this.size.height * scale);
    context.clip();
    context.lineCap = context.lineJoin = "round";
    for (const mark of this.stroke ? [...this.marks, this.stroke] : this.marks) drawMark(context, mark, scale);
    context.restore();
  }

  drawCursor() {
    const brush = this.size && this.probe.mouse && this.brush();
    this.cursor.hidden = !brush;
    if (!brush) return;
    const [left, top] = this.probe.mouse, side = `${2 * this.scale * clamp(brush.diameter / 2 / this.scale, RADIUS.least, RADIUS.most)}px`;
    Object.assign(this.cursor.style, { left: `${left}px`, top: `${top}px`, width: side, height: side, color: cssColour(brush.colour ?? [255, 255, 255]) });
  }
}

// A white rim sets a mark off from the prediction under it. The rim is red while the mark cannot be saved.
function drawMark(context, { points, radius, colour, unsaved }, scale) {
  context.beginPath();
  // A line of no length would not be drawn.
  context.moveTo(points[0][0] * scale - 0.01, points[0][1] * scale);
  for (const [x, y] of points) context.lineTo(x * scale, y * scale);
  context.globalCompositeOperation = colour ? "source-over" : "destination-out";
  const width = Math.max(2 * radius * scale, 6);
  Object.assign(context, { lineWidth: width + 3, strokeStyle: unsaved ? "#f33" : "#fff" }).stroke();
  if (colour) Object.assign(context, { lineWidth: width, strokeStyle: cssColour(colour) }).stroke();
}

// Four ticks point at the pixel, and leave it uncovered.
function drawCross(context, x, y) {
  context.beginPath();
  context.arc(x, y, 26, 0, 2 * Math.PI);
  for (const [right, down] of [[1, 0], [0, 1], [-1, 0], [0, -1]]) {
    context.moveTo(x + 7 * right, y + 7 * down);
    context.lineTo(x + 26 * right, y + 26 * down);
  }
  Object.assign(context, { lineWidth: 4, strokeStyle: "#000b", lineCap: "round" }).stroke();
  Object.assign(context, { lineWidth: 2, strokeStyle: "#ffe14d" }).stroke();
}
