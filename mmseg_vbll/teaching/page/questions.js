// Questions: showing the point that the model asks about, and taking its answer.

// `open` is set only while `question` is on the screen and unanswered, so that no key answers a point unseen.
const quiz = { active: false, question: null, open: false };
const OVERVIEW_SIDE = 150;

function setMode(active) {
  Object.assign(quiz, { active, question: null, open: false });
  document.body.classList.toggle("questions", active);
  classes.adding = false;
  byId("answered").textContent = "";
  stage.cancelStroke();
  keepPlace();
  renderTools();
  renderPanel();
  renderStage();
}

function showPainting() {
  if (!quiz.active) return;
  setMode(false);
  stage.fit();
  revealInList();
  openImage(view.image);
}

function showQuestions() {
  if (!server.state.can_predict) return notify("Questions start once two classes have marks.");
  if (!quiz.active) setMode(true);
  // They would be out of date by the time that they are shown again.
  Object.assign(view, { layers: null, marks: null });
  loadQuestion();
}

const loadQuestion = oneAtATime(async () => {
  // The next question depends on the last answer. The outbox calls again once that is saved.
  if (!quiz.active || outbox.actions.length) return;
  const question = await request("question").catch((error) => void (isAway(error) || notify(error.message)));
  if (question === undefined || !quiz.active || outbox.actions.length) return;
  if (question === null) {
    notify("There is nothing to ask just now. Paint a little more, or wait for more images.");
    return showPainting();
  }
  if (quiz.open && question.id === quiz.question.id) return;
  Object.assign(quiz, { question, open: false });
  await openImage(server.images[question.image]);
  if (quiz.question !== question) return;
  // If the image has become unreadable, “can’t tell” is the way on.
  quiz.open = Boolean(view.picture || view.problem);
  if (!view.picture) return;
  renderStage();
  stage.lookAt(question.x, question.y, question.span);
  drawOverview(question);
  renderPanel();
});

// The whole image, small, with a dot at the question.
function drawOverview({ x, y }) {
  const { width, height } = view.picture, scale = OVERVIEW_SIDE / Math.max(width, height), canvas = byId("overview");
  const context = Object.assign(canvas, { width: Math.ceil(width * scale), height: Math.ceil(height * scale) }).getContext("2d");
  // On the side where the image ends sooner, so that it hides less.
  canvas.classList.toggle("left", x < width / 2);
  context.imageSmoothingQuality = "high";
  context.drawImage(view.picture, 0, 0, canvas.width, canvas.height);
  context.arc(x * scale, y * scale, 4, 0, 2 * Math.PI);
  context.fillStyle = "#ffe14d";
  context.fill();
  context.stroke();
}

// A `className` of null is “can’t tell”.
function answer(className) {
  if (!quiz.open) return;
  const { id, x, y } = quiz.question;
  quiz.open = false;
  byId("answered").textContent = "";
  addMark({ image: view.image.name, className, points: [[x, y]], radius: RADIUS.least, question: { id, start: server.setup.start } });
}

function confirmAnswer({ question, className, undoes }) {
  if (question || undoes) byId("answered").textContent = undoes ? "Undone" : `✓ Last answer: ${className ?? "can’t tell"}`;
}

byId("paint").onclick = showPainting;
byId("ask").onclick = showQuestions;
byId("unsure").onclick = () => answer(null);
