// The borders between classes as lines, which stay thin at any zoom.

// The middles of the four pixel sides that meet at a corner, clockwise from the one above it.
const SIDES = [[0, -0.5], [0.5, 0], [0, 0.5], [-0.5, 0]];
// The lines around a corner, by the bits of the sides that are borders. Two are joined directly, which rounds off
// the steps, and more meet at the corner.
const CORNER_LINES = Array.from({ length: 16 }, (_, bits) => {
  const ends = SIDES.filter((_, side) => bits & (1 << side));
  return ends.length === 2 ? [ends.flat()] : ends.map((end) => [0, 0, ...end]);
});

// A Path2D for each class, in the pixels of `codes`. A border takes the later of its classes, as the first is
// often the background. Codes from `classCount` up are no class.
function traceOutlines(codes, width, height, classCount) {
  const paths = Array.from({ length: classCount }, () => new Path2D()), rank = (code) => (code < classCount ? code : 0);
  for (let y = 1; y < height; y++) {
    for (let x = 1, at = y * width + 1; x < width; x++, at++) {
      // The four pixels around the corner (x, y), clockwise from the top left.
      const a = codes[at - width - 1], b = codes[at - width], c = codes[at], d = codes[at - 1];
      if (a === b && b === c && c === d) continue;
      const path = paths[Math.max(rank(a), rank(b), rank(c), rank(d))];
      for (const line of CORNER_LINES[(a !== b) + 2 * (b !== c) + 4 * (c !== d) + 8 * (d !== a)]) {
        path.moveTo(x + line[0], y + line[1]);
        path.lineTo(x + line[2], y + line[3]);
      }
    }
  }
  return paths;
}

// Draws them over an image that is `across` by `down` on the screen. A line of one device pixel is about ten times
// as quick to draw as a wider one, so two of those lie side by side.
function drawOutlines(context, { paths, colours, width, height }, across, down) {
  const pixel = 1 / devicePixelRatio / Math.max(across / width, down / height);
  for (const shift of [-0.35 * pixel, 0.35 * pixel]) {
    context.save();
    context.scale(across / width, down / height);
    context.translate(shift, shift);
    context.lineWidth = 0.99 * pixel;
    paths.forEach((path, label) => Object.assign(context, { strokeStyle: cssColour(colours[label]) }).stroke(path));
    context.restore();
  }
}
