// The panel's words: what to do next, how good the model is, what is still being prepared, and finishing.

function advice() {
  const { classes: all, can_predict, answers } = server.state;
  if (quiz.question?.unfamiliar) return ["Is this something new?", "It is unlike all your marks. Choose its class or, if none fits, add a new one."];
  if (quiz.active) return ["What is at the cross?", "Choose the class of its very centre. If in doubt, choose “Can’t tell”."];
  if (all.length < 2) return ["1. Name your classes", "Add one for each thing that you want to find, and one for the rest, such as “background”."];
  const bare = chosenClass().labels ? all.find(({ labels }) => !labels) : chosenClass();
  if (!can_predict && bare) {
    const start = bare === chosenClass() ? "Click or paint inside" : "Now choose and paint";
    return ["2. Mark a little of each class", `${start} “${bare.name}”. One short stroke is enough. Any image will do.`];
  }
  if (!answers) return ["3. Correct it, or let it ask", "Paint where the prediction is wrong. Or press Next question, and it asks where an answer would help most."];
  return ["Correct it, or let it ask", "Look through a few images, and paint where it is wrong. Finish when it is good enough."];
}

function renderAccuracy() {
  const { accuracy, accuracy_note, answers, strokes } = server.state;
  byId("progress").hidden = !server.state.can_predict && !strokes;
  byId("interval").hidden = !accuracy;
  byId("accuracy").textContent = accuracy ? `About ${Math.round(100 * accuracy.value)}% of pixels are right` : "Accuracy: not known yet";
  byId("note").textContent = accuracy_note;
  byId("counts").textContent = `${counted(strokes, "stroke")} and ${counted(answers, "answer")} so far`;
  if (!accuracy) return setText(byId("range"), "It appears once you have answered enough questions.");
  const { value, low, high, count, skipped } = accuracy, [span, dot] = byId("interval").children;
  const without = skipped ? `, without ${skipped} that you could not tell` : "";
  byId("range").textContent = `Likely ${Math.round(100 * low)}% to ${Math.round(100 * high)}%, by your last ${count} answers at random points${without}.`;
  Object.assign(span.style, { left: percent(low), right: percent(1 - high) });
  dot.style.left = percent(value);
}

function renderEncoding() {
  const { encoded, total, unreadable } = server.state, [words, bar] = byId("encoding").children;
  byId("encoding").hidden = encoded >= total;
  words.textContent = `Preparing images: ${encoded.toLocaleString("en")} of ${total.toLocaleString("en")}`;
  Object.assign(bar, { max: total, value: encoded });
  Object.assign(byId("skipped"), { hidden: !unreadable.length, textContent: `${counted(unreadable.length, "file")} skipped` });
}

function renderPanel() {
  renderClasses();
  advice().forEach((text, index) => setText(byId("guide").children[index], text));
  byId("ask").disabled = byId("finish").disabled = !server.state.can_predict;
  renderAccuracy();
  renderEncoding();
}

byId("skipped").onclick = () => {
  // A reason names its file.
  byId("unreadable").querySelector("ul").replaceChildren(...server.state.unreadable.map(({ reason }) => element("li", {}, reason)));
  byId("unreadable").showModal();
};

byId("finish").onclick = async () => {
  const dialog = byId("finishing"), [title, problem] = dialog.children;
  [title.textContent, problem.textContent, byId("command").textContent] = ["Saving the model…", "", server.setup.command];
  byId("finished").hidden = byId("stop").disabled = true;
  dialog.showModal();
  try {
    await flush();
    if (outbox.failure) throw outbox.failure;
    await post("save");
    title.textContent = "The model is saved";
    byId("finished").hidden = byId("stop").disabled = false;
  } catch (error) {
    [title.textContent, problem.textContent] = ["The model is not saved", error.message];
  }
};

byId("stop").onclick = async () => {
  await post("stop").catch(() => null);
  server.stopped = true;
  byId("finishing").close();
  renderSaving();
};
