// The reader's place: filters, order, page, open image and how it is drawn. The URL's fragment holds it.
// Controls only call `go`, and `render` draws the page from the place, so a reload or Back gives the same page.

let place = new URLSearchParams(location.hash.slice(1));
const asked = (key) => place.get(key) ?? "";

// The place holds a number as it was typed. A browser's own number field reads −0.2 as 0.2, and 0,2 as 2.
function askedNumber(key) {
  const text = asked(key).trim().replace(/[−–]/g, "-");
  const number = Number(/^-?[1-9]\d{0,2}(,\d{3})+$/.test(text) ? text.replaceAll(",", "") : text.replace(",", "."));
  return text && Number.isFinite(number) ? number : null;
}

// A URL cannot hold a lone surrogate, and JSON's escapes can.
const nameInUrl = (image) => JSON.stringify(image.name).slice(1, -1);
// Where the viewer shows an image, or an object of the gallery.
const placeOf = (shown) => ({ image: nameInUrl(shown.image ?? shown), object: shown.number ?? "" });

function askedImage() {
  try {
    return imageNamed.get(JSON.parse(`"${asked("image")}"`));
  } catch {
    return undefined;
  }
}

let recentWrites = 0, laterWrite;

function writeUrl(method) {
  clearTimeout(laterWrite);
  laterWrite = undefined;
  recentWrites++;
  setTimeout(() => recentWrites--, 10_000);
  history[method](null, "", `#${place}`);
}

// An empty value removes its key. A `step` is a change that Back undoes.
function go(changes, { step = false } = {}) {
  if (step && laterWrite) writeUrl("replaceState");
  for (const [key, value] of Object.entries(changes)) {
    if (value === "") place.delete(key);
    else place.set(key, value);
  }
  clearTimeout(laterWrite);
  if (step) writeUrl("pushState");
  else if (recentWrites < 40) writeUrl("replaceState");
  // Browsers refuse the flood of writes that a slider or a held key would make.
  else laterWrite = setTimeout(writeUrl, 300, "replaceState");
  render();
}

function followHistory() {
  addEventListener("popstate", () => {
    clearTimeout(laterWrite);
    const before = place;
    place = new URLSearchParams(location.hash.slice(1));
    if (place.has("image")) return render();
    // Back closes the viewer, and should not also undo its settings.
    go(Object.fromEntries([...before].filter(([key]) => /^(layer|opacity|unoutlined|reject|limit\..*)$/.test(key))));
  });
}
