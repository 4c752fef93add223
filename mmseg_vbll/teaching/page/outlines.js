// The borders between classes as lines, which stay thin at any zoom.

// A Path2D for each class, in the pixels of `codes`. A border takes the later of its classes, as the first is
// often the background. Codes from `classCount` up are no class.
function traceOutlines(codes, width, height, classCount) {
  const paths = new Map();
  for (let y = 1; y < height; y++) {
    for (let x = 1, at = y * width + 1; x < width; x++, at++) {
      // The four pixels around the corner (x, y), clockwise from the top left.
      const a = codes[at - width - 1], b = codes[at - width], c = codes[at], d = codes[at - 1];
      if (a === b && b === c && c === d) continue;
      const label = Math.max(...[a, b, c, d].filter((code) => code < classCount));
      if (!paths.has(label)) paths.set(label, new Path2D());
      const path = paths.get(label);
      const ends = [a !== b && [x, y - 0.5], b !== c && [x + 0.5, y], c !== d && [x, y + 0.5], d !== a && [x - 0.5, y]].filter(Boolean);
      // Two ends are joined directly, which rounds off the steps. More meet at the corner.
      const hub = ends.length === 2 ? ends.pop() : [x, y];
      for (const end of ends) {
        path.moveTo(...hub);
        path.lineTo(...end);
      }
    }
  }
  return paths;
}
