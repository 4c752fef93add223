// Requests to the server, and what it last said. A failed request throws an error whose `status` is 0 if nothing answered.

const TOKEN = new URLSearchParams(location.search).get("token");
// `failure` is the error that keeps the page from the server, if any. `stopped` is set by the Stop button.
const server = { setup: null, state: null, images: [], failure: null, stopped: false };
// The revision that the stage shows, and the progress that the list shows.
const shown = { revision: null, list: "" };

async function request(path, options = {}, read = "json") {
  let status = 0, message = "teach is not answering.";
  try {
    const response = await fetch(`api/${path}`, { ...options, headers: { Authorization: `token ${TOKEN}` } });
    if (response.ok) return await response[read]();
    status = response.status;
    message = status === 500 ? "teach failed, and its terminal says why." : await response.text();
  } catch {
    // The connection failed, so the next poll that succeeds must load everything again.
    shown.revision = null;
  }
  throw Object.assign(new Error(message), { status });
}

const post = (path, body = {}) => request(path, { method: "POST", body: JSON.stringify(body) });
// The poll reports these errors.
const isAway = ({ status }) => status === 0 || status === 403;
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

// Wraps a job so that it never runs twice at once. Calls during a run share one more run, and wait for it.
function oneAtATime(job) {
  let running = null, again = false;
  async function loop() {
    try {
      while (again) {
        again = false;
        await job();
      }
    } finally {
      running = null;
    }
  }
  return () => {
    again = true;
    return (running ??= loop());
  };
}

let noticeTimer;

// A message over the image, for a few seconds.
function notify(text) {
  Object.assign(byId("notice"), { textContent: text, hidden: false });
  clearTimeout(noticeTimer);
  noticeTimer = setTimeout(() => (byId("notice").hidden = true), 3000 + 40 * text.length);
}

// The browser's storage may be full or turned off. The page then works from memory, and warns before it is closed.
function attempt(use) {
  try {
    return use();
  } catch {
    return null;
  }
}

// A screen reader repeats a status whenever it is written, even with the same words.
function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}
