// The list of images. Only the rows in sight exist, so that thousands of images scroll as easily as ten.

// The height is that of `#rows button`, with a gap.
const ROW_HEIGHT = 116, KEPT_THUMBNAILS = 300;
const list = { rows: new Map(), thumbnails: new Map() };

function listedImages() {
  const wanted = byId("search").value.trim().toLowerCase();
  return server.images.filter(({ name, unreadable }) => !unreadable && name.toLowerCase().includes(wanted));
}

function paintOn(image) {
  showPainting();
  openImage(image);
}

function stepImage(step) {
  const listed = listedImages(), { id } = view.image;
  const image = step > 0 ? listed.find((image) => image.id > id) : listed.findLast((image) => image.id < id);
  if (image) paintOn(image);
}

function revealInList() {
  const box = byId("list"), top = listedImages().findIndex(({ id }) => id === view.image.id) * ROW_HEIGHT;
  // While questions jump about the folder, loading thumbnails would only slow them.
  if (top >= 0 && !quiz.active) box.scrollTop = clamp(box.scrollTop, top + ROW_HEIGHT - box.clientHeight, top);
  renderList();
}

function newRow({ id, name }) {
  const picture = element("img", { alt: "", draggable: false });
  return element("button", { title: name, onclick: () => paintOn(server.images[id]) }, picture, element("span", {}, name), element("b"));
}

function renderList() {
  const listed = listedImages(), { scrollTop, clientHeight } = byId("list");
  byId("rows").style.height = `${listed.length * ROW_HEIGHT}px`;
  const first = Math.max(Math.floor(scrollTop / ROW_HEIGHT) - 1, 0), rows = new Map();
  for (const [offset, image] of listed.slice(first, clientHeight && first + Math.ceil(clientHeight / ROW_HEIGHT) + 3).entries()) {
    const row = list.rows.get(image.id) ?? byId("rows").appendChild(newRow(image));
    Object.assign(row, { ariaCurrent: image.id === view.image?.id, className: image.encoded ? "encoded" : "" });
    Object.assign(row.lastChild, { textContent: image.labels, hidden: !image.labels, title: counted(image.labels, "mark") });
    row.style.top = `${(first + offset) * ROW_HEIGHT}px`;
    rows.set(image.id, row);
  }
  for (const [id, row] of list.rows) if (!rows.has(id)) row.remove();
  list.rows = rows;
  loadThumbnails();
}

// One at a time, and only those still in sight, so that a stroke never queues behind them.
const loadThumbnails = oneAtATime(async () => {
  const { thumbnails } = list;
  for (const [id, row] of list.rows) {
    if (!row.isConnected || row.firstChild.src) continue;
    if (!thumbnails.has(id)) {
      const blob = await request(`images/${id}/thumbnail`, {}, "blob").catch(() => null);
      if (!blob) continue;
      thumbnails.set(id, URL.createObjectURL(blob));
    }
    row.firstChild.src = thumbnails.get(id);
  }
  for (const [id, address] of thumbnails) {
    if (thumbnails.size <= KEPT_THUMBNAILS) break;
    URL.revokeObjectURL(address);
    thumbnails.delete(id);
  }
});

byId("list").onscroll = byId("search").oninput = renderList;
byId("search").onkeydown = ({ key }) => {
  if (key !== "Enter" || !listedImages().length) return;
  paintOn(listedImages()[0]);
  stage.canvas.focus();
};
new ResizeObserver(renderList).observe(byId("list"));
byId("images").hidden = innerWidth < 1000;
byId("toggle-list").onclick = () => (byId("images").hidden = !byId("images").hidden);
