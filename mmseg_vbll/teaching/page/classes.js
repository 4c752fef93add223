// The classes: choosing, adding, renaming and removing them. During a question, each is an answer.

// After the digits come the letters that no tool uses.
const CLASS_KEYS = [..."1234567890acdgijlmorstvwyz"];
const classes = { chosen: 0, adding: false, drawn: "" };
const chosenClass = () => server.state?.classes[classes.chosen];

function chooseClass(label) {
  if (label >= server.state.classes.length) return;
  if (quiz.active) return answer(server.state.classes[label].name);
  classes.chosen = label;
  chooseTool("brush");
  renderPanel();
}

function classRow({ name, colour }, label) {
  const key = CLASS_KEYS[label] ? [element("kbd", { className: "keys" }, CLASS_KEYS[label].toUpperCase())] : [];
  const parts = [...key, element("i", { style: `background:${cssColour(colour)}` }), element("span", {}, name), element("small")];
  const edit = { className: "plain painting", title: "Rename or remove", ariaLabel: `Rename or remove ${name}`, onclick: () => editClass(label) };
  return element("li", {}, element("button", { className: "choice", title: name, onclick: () => chooseClass(label) }, ...parts), element("button", edit, "⋯"));
}

function renderClasses() {
  const all = server.state.classes, names = JSON.stringify(all.map(({ name, colour }) => [name, colour]));
  // A row that is replaced under a finger loses its tap.
  if (names !== classes.drawn) byId("classes").replaceChildren(...all.map(classRow));
  Object.assign(classes, { drawn: names, chosen: clamp(classes.chosen, 0, Math.max(all.length - 1, 0)) });
  byId("classes").querySelectorAll(".choice").forEach((button, label) => {
    button.ariaPressed = quiz.active ? null : label === classes.chosen;
    button.querySelector("small").textContent = all[label].labels ? counted(all[label].labels, "mark") : "";
  });
  byId("new").hidden = classes.adding || all.length < 2;
  byId("adding").hidden = !byId("new").hidden;
}

function setAdding(adding) {
  classes.adding = adding;
  byId("new-name").value = "";
  renderClasses();
  (adding ? byId("new-name") : stage.canvas).focus();
}

byId("new").onclick = () => setAdding(true);
byId("adding").onsubmit = async (event) => {
  event.preventDefault();
  const field = byId("new-name"), name = field.value;
  if (!name.trim()) return setAdding(false);
  // The next name may be typed before the reply comes.
  field.value = "";
  try {
    const label = await post("classes", { name });
    await loadState();
    // With no marks yet, more names are likely to follow, and painting starts from the first.
    if (!server.state.classes.some(({ labels }) => labels) && !server.state.can_predict) {
      classes.adding = true;
      renderClasses();
      return field.focus();
    }
    setAdding(false);
    chooseClass(label);
  } catch (error) {
    field.value ||= name;
    notify(`The class was not added. ${error.message}`);
  }
};
byId("canvas").addEventListener("pointerdown", () => classes.adding && !quiz.active && setAdding(false));

function editClass(label) {
  const dialog = byId("editing"), problem = dialog.querySelector(".problem"), { name, labels } = server.state.classes[label];
  async function change(path, body) {
    try {
      await flush();
      // Unsaved marks hold their class by name.
      if (outbox.actions.length) throw new Error("Your last marks have to be saved first.");
      await loadState();
      if (server.state.classes[label]?.name !== name) throw new Error("Another tab has changed this class.");
      await post(`classes/${label}/${path}`, body);
      await loadState();
      for (const mark of body ? [...outbox.done, ...outbox.undone] : []) {
        if (mark.className === name) mark.className = server.state.classes[label].name;
      }
      dialog.close();
    } catch (error) {
      problem.textContent = error.message;
    }
  }
  dialog.querySelector("form").onsubmit = (event) => {
    event.preventDefault();
    change("rename", { name: byId("edited-name").value });
  };
  Object.assign(byId("remove"), { onclick: () => change("remove"), disabled: labels > 0, title: labels ? "Only a class with no marks can be removed" : "" });
  problem.textContent = "";
  byId("edited-name").value = name;
  dialog.showModal();
  byId("edited-name").select();
}
