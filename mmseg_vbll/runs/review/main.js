// Draws the page from the place and the marks, at the start and whenever either changes.

function render() {
  const wasOpen = viewer.card, wasListed = gallery.list;
  renderFilters();
  renderGallery();
  renderViewer();
  renderMarking();
  renderOutdated();
  if (!wasOpen || viewer.image) return;
  // A mark may have taken the image out of the list. The focus then goes to the next one that is left.
  const listed = new Set(gallery.list), nearest = [wasOpen, ...wasListed.slice(wasListed.indexOf(wasOpen) + 1)].find((image) => listed.has(image));
  focusCard(nearest ? gallery.list.indexOf(nearest) : gallery.list.length - 1);
}

function renderStoredMarks() {
  readMarks();
  render();
}

followHistory();
addEventListener("storage", ({ key }) => key === MARKS_KEY && renderStoredMarks());
addEventListener("pageshow", ({ persisted }) => persisted && renderStoredMarks());
renderStoredMarks();
if (asked("image") && !viewer.image) warn(`This run has no image named ${asked("image")}.`);
