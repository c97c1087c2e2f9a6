
// Shows the choices in the page, and takes them from the mouse, touch and the keyboard.

const one = (query, parent = document) => parent.querySelector(query);
const all = (query, parent = document) => [...parent.querySelectorAll(query)];
const cards = all("main figure"), thresholds = all("[data-threshold]"), viewer = one("dialog");
const everything = { top: 0, minScore: thresholds.at(-1).dataset.threshold };
const pageName = tagOf(JSON.stringify([data.scores, data.ranking.map(entry => entry.score)]));
const cut = recall(pageName) ?? { ...everything, bestOfGroup: !one("#groups").disabled };
let current = photos[0], comparing = false;

// A browser never replaces a download, so a fixed name would lead a command to older choices.
const fileName = csv => `choices-${tagOf(csv)}.csv`;

function verdict(photo, kept) {
  if (photo.choice) return photo.choice === "keep" ? "Kept by you" : "Rejected";
  if (kept.has(photo)) return "Kept";
  if (!cut.bestOfGroup || photo.frames.length === 1) return "Below the cut";
  if (photo.rank === null && photo !== pickOf(photo)) return "Lesser copy";
  return photo.frames.some(frame => kept.has(frame)) ? "Another frame is kept" : "Below the cut";
}

function render() {
  const { kept, count } = select(cut);
  for (const card of all("figure[data-id]")) {
    const photo = photos[card.dataset.id], isPick = photo === pickOf(photo);
    const label = `${verdict(photo, kept)} ${"★".repeat(photo.rating || 0)}`.trim();
    const state = [label, isPick].join();
    if (card.dataset.state === state) continue;
    Object.assign(card.dataset, { state, kept: kept.has(photo), choice: photo.choice || "" });
    one(".verdict", card).textContent = label;
    const pressed = { keep: photo.choice === "keep", reject: photo.choice === "reject", best: isPick };
    for (const button of all(".choose button", card)) {
      button.setAttribute("aria-pressed", pressed[button.name] ?? button.value <= photo.rating);
    }
  }
  for (const row of thresholds) {
    const minScore = row.dataset.threshold;
    one("b", row).textContent = select({ ...cut, top: 0, minScore }).count.toLocaleString("en");
    row.setAttribute("aria-pressed", !cut.top && minScore === cut.minScore);
  }
  if (document.activeElement !== one("#count")) one("#count").value = count;
  one("#groups").checked = cut.bestOfGroup;
  renderCommands(count);
}

function renderCommands(count) {
  const csv = choicesAsCsv(), file = `~/Downloads/${fileName(csv)}`;
  const command = [
    `foveal select ${data.scores}`,
    cut.bestOfGroup && "--best-of-group",
    cut.top ? `--top ${cut.top}` : `--min-score ${cut.minScore}`,
    csv && `--choices ${file}`,
  ].filter(Boolean).join(" ");
  one("#select").value = `${command} --out best-${count}-${tagOf(pageName + command)}`;
  one("#stars").value = `foveal stars ${data.scores} --choices ${file}`;
  one("#fit").value = `foveal fit ${data.folder} --labels ${file} --out run-${tagOf(csv)}`;
  one("#total").textContent = count.toLocaleString("en");
  one("#chosen").hidden = one("#save-first").hidden = one("#save").disabled = !csv;
  one("#save").classList.toggle("due", Boolean(csv) && recall([pageName, "saved"]) !== tagOf(csv));
}

function setCut(change) {
  remember(pageName, Object.assign(cut, change));
  render();
}

// A copy of a photo's card for the viewer, with its large picture and perhaps its crop.
function enlarged(photo) {
  const card = cards[photo.id].cloneNode(true), image = one("img", card);
  if (photo.large) image.src = photo.large;
  if (photo.crop && comparing) {
    const crop = { src: photo.crop, className: "crop", alt: "A detail at full resolution" };
    one(".picture", card).after(Object.assign(new Image(), crop));
  }
  return card;
}

// Make this the photo that keys act on.
function moveTo(photo = current) {
  current = photo;
  const shown = comparing ? photo.frames : [photo], showing = shown.map(frame => frame.id).join();
  if (viewer.open && viewer.dataset.showing !== showing) {
    one("#frames").replaceChildren(...shown.map(enlarged));
    one("#frames").classList.toggle("several", shown.length > 1);
    viewer.dataset.showing = showing;
  }
  one("#place").textContent = `${photo.id + 1} of ${photos.length}`;
  one("#compare").hidden = photo.frames.length === 1;
  one("#compare").textContent = comparing ? "Enlarge" : `Compare ${photo.frames.length}`;
  const card = one(`[data-id="${photo.id}"]`, viewer.open ? viewer : one("main"));
  one(".picture", card).focus({ preventScroll: true });
  card.scrollIntoView({ block: "nearest" });
}

function view(asGroup) {
  comparing = asGroup;
  viewer.dataset.showing = "";
  if (!viewer.open) viewer.showModal();
  moveTo();
}

const step = by => moveTo(photos[current.id + by]);
const stepGroup = by => moveTo(photos[current.frames.at(by > 0 ? -1 : 0).id + by]?.frames[0]);

function stepRow(by) {
  const isInColumn = photo => cards[photo.id].offsetLeft === cards[current.id].offsetLeft;
  const further = by > 0 ? photos.slice(current.id + 1) : photos.slice(0, current.id).reverse();
  moveTo(further.find(isInColumn));
}

// What each button does, by its name. A second press undoes a choice.
const actions = {
  keep: () => choose(current, { choice: current.choice === "keep" ? "" : "keep" }),
  reject: () => choose(current, { choice: current.choice === "reject" ? "" : "reject" }),
  best: () => choose(current, { best: current !== pickOf(current) }),
  rate: ({ value }) => choose(current, { rating: current.rating === +value ? 0 : +value }),
  forget: () => confirm("Clear every choice on this page?") && photos.forEach(clear),
  open: () => view(viewer.open && !comparing),
  group: () => view(true),
  step: ({ value }) => (comparing ? stepGroup : step)(+value),
  close: () => viewer.close(),
  copy: button => {
    button.previousElementSibling.select();
    navigator.clipboard.writeText(button.previousElementSibling.value);
  },
  threshold: ({ dataset }) => {
    setCut({ top: 0, minScore: dataset.threshold });
    all("main [data-kept=true][data-choice='']").at(-1)?.scrollIntoView({ block: "center" });
  },
  save: () => {
    const csv = choicesAsCsv(), href = URL.createObjectURL(new Blob([csv], { type: "text/csv" }));
    Object.assign(document.createElement("a"), { href, download: fileName(csv) }).click();
    remember([pageName, "saved"], tagOf(csv));
  },
};
const keys = {
  p: () => choose(current, { choice: "keep" }),
  x: () => choose(current, { choice: "reject" }),
  b: () => choose(current, { best: true }),
  u: () => clear(current),
  c: () => view(!(viewer.open && comparing)),
  arrowleft: () => step(-1),
  arrowright: () => step(1),
  arrowup: () => (viewer.open ? stepGroup : stepRow)(-1),
  arrowdown: () => (viewer.open ? stepGroup : stepRow)(1),
  ...Object.fromEntries([..."012345"].map(key => [key, () => choose(current, { rating: +key })])),
};

document.addEventListener("focusin", ({ target }) => {
  current = photos[target.closest("figure")?.dataset.id] ?? current;
});
document.addEventListener("click", event => {
  const button = event.target.closest("button");
  if (!button) return;
  if (button.closest("figure")) button.focus({ preventScroll: true }); // Safari would not.
  actions[button.name](button);
  render();
});
document.addEventListener("keydown", event => {
  const action = keys[event.key.toLowerCase()];
  const isForBrowser = event.ctrlKey || event.metaKey || event.altKey;
  if (!action || !current || isForBrowser || event.target.matches("#count, textarea")) return;
  event.preventDefault();
  // No key changes a photo that is not marked as the current one.
  if (!viewer.open && !event.target.closest("figure")) return moveTo();
  action();
  if (event.shiftKey && /^[pxb]$/i.test(event.key)) (event.key === "B" ? stepGroup : step)(1);
  else moveTo();
  render();
});
viewer.addEventListener("close", () => {
  one("#frames").replaceChildren();
  moveTo();
});
one("#count").addEventListener("input", ({ target }) => {
  if (target.validity.valid) setCut(target.value ? { top: target.valueAsNumber } : everything);
});
one("#count").addEventListener("blur", render);
one("#groups").addEventListener("change", ({ target }) => setCut({ bestOfGroup: target.checked }));
one("#histogram").open = matchMedia("(min-width: 760px)").matches;
render();
