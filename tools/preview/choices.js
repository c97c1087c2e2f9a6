// A person's choices: how they are remembered and saved, and what `foveal select` makes of them.

const data = JSON.parse(document.getElementById("data").textContent);
// The ranking also holds counts of photos that are not shown, which have no `id`.
const photos = data.ranking.filter(entry => "id" in entry).sort((a, b) => a.id - b.id);
const groups = new Map();
for (const photo of photos) {
  photo.frames = groups.get(photo.group) ?? [];
  photo.frames.push(photo);
  if (photo.group) groups.set(photo.group, photo.frames);
  // Each photo is stored alone, so that its choices also outlast a new page with new scores.
  photo.storedAs = [photo.path, photo.key, photo.fingerprint ?? photo.score];
  Object.assign(photo, recall(photo.storedAs));
}

function recall(name) {
  try {
    return JSON.parse(localStorage.getItem(JSON.stringify(["foveal", name])));
  } catch {
    return null;
  }
}

function remember(name, value) {
  try {
    localStorage.setItem(JSON.stringify(["foveal", name]), JSON.stringify(value));
  } catch {
    document.getElementById("forgetful").hidden = false;
  }
}

// Change a photo's `choice`, `rating` or `best`. A group has one best, which is not rejected.
function choose(photo, change) {
  if (change.best && photo.frames.length === 1) return;
  if (change.best) photo.frames.forEach(frame => choose(frame, { best: false }));
  if (change.best && photo.choice === "reject") photo.choice = "";
  if (change.choice === "reject") Object.assign(photo, { best: false, wasRejected: true });
  const { choice, rating, best, wasRejected } = Object.assign(photo, change);
  remember(photo.storedAs, { choice, rating, best, wasRejected });
}

const clear = photo => choose(photo, { choice: "", rating: 0, best: false });
const pickOf = ({ frames }) => (frames.length > 1 ? frames.find(frame => frame.best) : undefined);
const passes = (entry, cut) => Boolean(cut.top) || entry.score >= Number(cut.minScore);

// The frame that `--best-of-group` takes from this photo's group, if any.
function standIn(photo, cut) {
  if (pickOf(photo)) return pickOf(photo);
  if (photo.frames.some(frame => frame.choice === "keep")) return undefined;
  const originals = photo.frames.filter(frame => frame.rank !== null && !frame.choice);
  return originals.sort((a, b) => a.rank - b.rank).find(frame => passes(frame, cut));
}

// What `foveal select` takes: the photos on the page, and a count that includes the others.
// A cut has `bestOfGroup`, and either `top` or `minScore`.
function select(cut) {
  const kept = new Set(photos.filter(photo => photo.choice === "keep"));
  const limit = cut.top || Infinity;
  let count = kept.size;
  for (const entry of data.ranking) {
    if (count >= limit || !passes(entry, cut)) break;
    if (!entry.frames) {
      const ofGroups = cut.top ? entry.best : entry.highest;
      count = Math.min(limit, count + (cut.bestOfGroup ? ofGroups : entry.photos));
      continue;
    }
    const photo = cut.bestOfGroup && entry.frames.length > 1 ? standIn(entry, cut) : entry;
    // A person's pick takes the group's highest place, so that picking never drops a group.
    const place = cut.bestOfGroup && pickOf(entry) ? entry.frames[0] : photo;
    if (entry === place && !photo.choice) {
      kept.add(photo);
      count += 1;
    }
  }
  return { kept, count };
}

// The file that pipeline/metadata/choices.py reads, or "" if there is no choice.
function choicesAsCsv() {
  const quoted = text => `"${text.replace(/^'*[=+\-@]/, "'$&").replaceAll('"', '""')}"`;
  // An empty row takes back a rejection that `foveal stars` may have written to a sidecar.
  const hasRow = photo => photo.choice || photo.rating || photo.wasRejected || pickOf(photo);
  const rows = photos.filter(hasRow).map(photo => {
    const row = { ...photo, best: Number(photo === pickOf(photo)) };
    return data.columns.map(column => quoted(String(row[column] || "")));
  });
  // Without the byte order mark, Excel garbles accents.
  return rows.length ? `\ufeff${[data.columns, ...rows].join("\r\n")}\r\n` : "";
}

// A few letters that change with the text, by FNV-1a.
function tagOf(text) {
  let hash = 0x811c9dc5;
  for (const letter of text) hash = Math.imul(hash ^ letter.codePointAt(0), 0x01000193);
  return (hash >>> 0).toString(36);
}
