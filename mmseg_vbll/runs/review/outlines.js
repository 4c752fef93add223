// Objects' outlines: unpacking them, drawing them on the stage and on cards, and finding the one that is pointed at.

const UNDECIDED = { colour: [255, 255, 255] }, CHOSEN = { colour: [255, 235, 0] };
// A canvas strokes about this many sides in a frame. More are set pixel by pixel, as thin lines.
const MOST_STROKED = 12_000;

// The inverse of `_pack_objects`, in pixels of the page's picture.
async function unpackedObjects(image, { rows, moves, rings, firstRings, step }) {
  const exact = new Float32Array(await inflated(moves));
  for (let at = 2; at < exact.length; at++) exact[at] += exact[at - 2];
  const points = exact.map((value) => value / step);
  return rows.map(([label, pixels, confidence, area, ...box], index) => {
    const [left, top, width, height] = box.map((value) => value / step), starts = rings.slice(firstRings[index], firstRings[index + 1] + 1);
    return { number: index + 1, outcome: outcomeOf(image, index + 1), label, pixels, confidence, area, left, top, width, height, points, starts };
  });
}

// Visits each side of the outline and of its holes. A ring ends with its first point.
function eachSide({ points, starts }, visit) {
  for (let ring = 1; ring < starts.length; ring++) {
    for (let at = 2 * starts[ring - 1]; at < 2 * starts[ring] - 2; at += 2) visit(points[at], points[at + 1], points[at + 2], points[at + 3]);
  }
}

function holds(object, x, y) {
  if (x < object.left || x > object.left + object.width || y < object.top || y > object.top + object.height) return false;
  let inside = false;
  eachSide(object, (x0, y0, x1, y1) => (inside = inside !== (y0 > y !== y1 > y && x < x0 + ((y - y0) / (y1 - y0)) * (x1 - x0))));
  return inside;
}

// A view has its left and top in the picture, its scale, and its width and height on the screen.
function eachSideIn({ left, top, scale, width, height }, object, visit) {
  eachSide(object, (fromX, fromY, toX, toY) => {
    const x0 = (fromX - left) * scale, y0 = (fromY - top) * scale, x1 = (toX - left) * scale, y1 = (toY - top) * scale;
    if ((x0 >= 0 || x1 >= 0) && (y0 >= 0 || y1 >= 0) && (x0 < width || x1 < width) && (y0 < height || y1 < height)) visit(x0, y0, x1, y1);
  });
}

// On a dark line, so that it shows on any picture.
function strokeOutline(context, view, object, { colour, dashes = [] }, lineWidth = 1.5) {
  let endX, endY;
  context.beginPath();
  eachSideIn(view, object, (x0, y0, x1, y1) => {
    if (x0 !== endX || y0 !== endY) context.moveTo(x0, y0);
    context.lineTo((endX = x1), (endY = y1));
  });
  for (const [strokeStyle, more, pattern] of [["#000a", 1.5, []], [cssColour(colour), 0, dashes]]) {
    Object.assign(context, { strokeStyle, lineWidth: lineWidth + more, lineJoin: "bevel" }).setLineDash(pattern);
    context.stroke();
  }
}

function plottedOutlines(view, shown, styleOf) {
  const { left, top, scale, width, height } = view, pixels = new ImageData(width, height), words = new Uint32Array(pixels.data.buffer);
  let word;
  const plot = (x, y) => x >= 0 && x < width && y >= 0 && y < height && (words[(y | 0) * width + (x | 0)] = word);
  const line = (x0, y0, x1, y1) => {
    const steps = Math.ceil(Math.max(Math.abs(x1 - x0), Math.abs(y1 - y0)));
    for (let step = 0; step < steps; step++) plot(x0 + ((x1 - x0) * step) / steps, y0 + ((y1 - y0) * step) / steps);
  };
  for (const object of shown) {
    const { colour } = styleOf(object);
    word = (255 << 24) | (colour[2] << 16) | (colour[1] << 8) | colour[0];
    if (Math.max(object.width, object.height) * scale > 3) eachSideIn(view, object, line);
    else plot((object.left + object.width / 2 - left) * scale, (object.top + object.height / 2 - top) * scale);
  }
  const canvas = element("canvas", { width, height });
  canvas.getContext("2d").putImageData(pixels, 0, 0);
  return canvas;
}

// The side of a square that shows the object with some of its surroundings.
const surroundings = ({ width, height }) => Math.max(1.6 * width, 1.6 * height, 16);

function drawCrop(canvas, picture, object) {
  const side = Math.min(surroundings(object), Math.max(picture.width, picture.height)), context = canvas.getContext("2d");
  const start = (middle, length) => (side < length ? clamp(middle - side / 2, 0, length - side) : (length - side) / 2);
  const left = start(object.left + object.width / 2, picture.width), top = start(object.top + object.height / 2, picture.height);
  const { width, height } = canvas;
  context.drawImage(picture, left, top, side, side, 0, 0, width, height);
  strokeOutline(context, { left, top, scale: width / side, width, height }, object, CHOSEN, 1.5 * devicePixelRatio);
}

// The audit is blind, and an object's number is its rank by confidence.
function describeObject(object) {
  const { label, pixels, area, confidence } = object, size = `${pixels} pixels${area ? `, ${figure(area)} m²` : ""}`;
  if (inAudit()) return `${run.objects.names[label]} · ${size}`;
  return [objectName(object), size, `confidence ${confidence.toFixed(3)}`, object.outcome?.title].filter(Boolean).join(" · ");
}

class ObjectStage extends Stage {
  // An object is `chosen` by a click or by its card, and stays so while another is `pointed` at.
  chosen = undefined;
  pointed = undefined;

  get objects() {
    return (!asked("unoutlined") && this.size?.objects) || [];
  }

  // Unknown objects may lie on others, and the smallest is the hardest to reach.
  objectAt(x, y) {
    return this.objects.filter((object) => holds(object, x, y)).sort((a, b) => a.pixels - b.pixels)[0];
  }

  choose(object) {
    this.chosen = object;
    if (!object) return this.draw();
    const { clientWidth, clientHeight } = this.canvas, scale = Math.min(clientWidth, clientHeight) / (2 * surroundings(object));
    Object.assign(this, { probe: {}, x: object.left + object.width / 2, y: object.top + object.height / 2 });
    this.zoomBy(scale / this.scale);
    if (this.zoom === 1) this.fit();
  }

  onUp(event) {
    super.onUp(event);
    if (event.type === "pointercancel" || this.travel >= TAP || !this.objects.length) return;
    this.chosen = this.objectAt(...this.toImage(...this.positionOf(event)));
    this.draw();
  }

  report() {
    if (!this.size) return;
    super.report();
    if (this.pointed !== this.objectAt(...this.point)) return this.draw();
    [this.chosen, this.pointed !== this.chosen && this.pointed].forEach((object, index) => {
      const line = byId("objects-named").children[index], text = object ? describeObject(object) : "";
      // A screen reader would say an equal text again.
      if (line.textContent !== text) line.textContent = text;
    });
  }

  decorate(context, scale) {
    this.pointed = this.objectAt(...this.point);
    if (this.objects.length && scale) this.drawOutlines(context, scale);
    super.decorate(context, scale);
  }

  drawOutlines(context, scale) {
    const { clientWidth: width, clientHeight: height } = this.canvas, [left, top] = this.toImage(0, 0), [right, bottom] = this.toImage(width, height);
    const view = { left, top, scale, width, height }, styleOf = inAudit() ? () => UNDECIDED : (object) => object.outcome ?? UNDECIDED;
    const shown = this.objects.filter((each) => each.left < right && each.left + each.width > left && each.top < bottom && each.top + each.height > top);
    let sides = 0;
    const isCrowded = shown.some((object) => {
      eachSideIn(view, object, () => sides++);
      return sides > MOST_STROKED;
    });
    context.save();
    context.translate(left * scale, top * scale);
    if (isCrowded) {
      // Pointing at another object draws the same view again.
      const key = JSON.stringify([view, viewer.loads, Boolean(viewer.content), inAudit()]);
      if (this.plotted?.key !== key) this.plotted = { key, canvas: plottedOutlines(view, shown, styleOf) };
      context.drawImage(this.plotted.canvas, 0, 0);
    } else for (const object of shown) strokeOutline(context, view, object, styleOf(object));
    if (shown.includes(this.pointed)) strokeOutline(context, view, this.pointed, styleOf(this.pointed), 3);
    if (shown.includes(this.chosen)) strokeOutline(context, view, this.chosen, { ...styleOf(this.chosen), ...CHOSEN }, 3);
    context.restore();
  }
}
