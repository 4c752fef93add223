// Draws the page from the place and the marks, at the start and whenever either changes.

function render() {
  const wasOpen = viewer.image;
  renderFilters();
  renderGallery();
  renderViewer();
  renderMarking();
  if (wasOpen && !viewer.image) focusCard(gallery.list.indexOf(wasOpen));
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
