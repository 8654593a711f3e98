"use strict";
// Text from a run enters the page only through `append`, which never parses it as markup.

const runs = JSON.parse(document.getElementById("data").textContent);
const find = (selector) => document.querySelector(selector);
const all = (selector) => [...document.querySelectorAll(selector)];
const view = { run: null, byId: null, selected: null, sort: null, direction: 1 };
const MAX_DIFF_CELLS = 4e6;
const TONES = { retired: "retired", stabilised: "stable", promoted: "active", revived: "active", mutated: "trial", added: "trial" };
const KINDS = { mutated: "born by mutation", added: "born from failures", mutation_failed: "no child" };

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (value !== false) node.setAttribute(name, value);
  }
  node.append(...children.flat().filter((child) => child || child === 0));
  return node;
}
const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const fixed = (value) => (value === null ? "–" : value.toFixed(2));
const signed = (value) => (value > 0 ? "+" : "") + fixed(value);
const words = (code) => code.replaceAll("_", " ");
const badge = (text, tone = text) => html("span", { class: `badge ${tone}` }, text);
const when = ({ stage, step }) => (stage === "rl" ? `step ${step}` : "before RL");
const wording = (skill) => [skill.name, skill.principle, skill.when_to_apply].filter(Boolean).join("\n");
const part = (title, ...content) => [html("h4", {}, title), ...content.flat()];

function showRun(index) {
  view.run = runs[index];
  view.byId = new Map(view.run.skills.map((skill) => [skill.id, skill]));
  all("[data-run]").forEach((section, place) => (section.hidden = place !== index));
  find("#skills").classList.toggle("no-effects", view.run.skills.every((skill) => skill.effect === null));
  showTable();
  showSkill(view.run.skills[0]);
}

function matches(skill) {
  const reasons = skill.events.map((event) => `${event.reason} ${event.summary} ${event.failure_category ?? ""}`);
  const text = words([skill.id, wording(skill), skill.state, ...skill.scope, ...reasons].join(" ").toLowerCase());
  const terms = words(find("#search").value.toLowerCase()).split(/\s+/);
  return terms.every((term) => text.includes(term)) && ["", skill.state].includes(find("#state").value);
}

function compare(first, second) {
  const value = (skill) => (view.sort === "fitness" && !skill.warm ? null : skill[view.sort]);
  const [a, b] = [value(first), value(second)];
  if (a === null || b === null) return (a === null) - (b === null);
  return view.direction * (typeof a === "string" ? a.localeCompare(b) : a - b);
}

function showTable() {
  const skills = view.run.skills.filter(matches);
  if (view.sort) skills.sort(compare);
  find("#found").textContent = `${skills.length} of ${view.run.skills.length}`;
  const row = (skill) =>
    html(
      "tr",
      { "data-id": skill.id, "aria-current": skill === view.selected, click: () => showSkill(skill) },
      html("td", {}, html("button", {}, skill.name), html("small", {}, skill.principle)),
      html("td", {}, badge(skill.state)),
      [skill.generation, skill.uses, fixed(skill.warm ? skill.fitness : null)].map((value) => html("td", { class: "n" }, value)),
      html("td", { class: "n effect" }, signed(skill.effect)),
    );
  find("#rows").replaceChildren(...skills.map(row));
}

function showSkill(skill) {
  view.selected = skill;
  for (const row of all("#rows tr")) {
    if (row.dataset.id === skill.id) row.setAttribute("aria-current", "true");
    else row.removeAttribute("aria-current");
  }
  const detail = find("#detail");
  detail.replaceChildren();
  fill(detail, {}, skill ? describe(skill) : [html("p", { class: "muted" }, "This run has no skills.")]);
  detail.scrollTop = 0;
}

function describe(skill) {
  const parent = view.byId.get(skill.parent);
  const fitness = skill.track.filter((point) => point[1] !== null).map((point) => point.slice(0, 2));
  const effect = skill.track.filter((point) => point[2] !== null).map(([step, , ...rest]) => [step, ...rest]);
  const reach = Math.ceil(10 * Math.max(0.1, ...effect.flatMap((point) => point.slice(1).map(Math.abs)))) / 10;
  const tree = family(skill);
  return [
    html("h3", {}, skill.name),
    html("p", { class: "muted" }, badge(skill.state), ` ${skill.id} · generation ${skill.generation} · ${skill.scope.join(", ") || "general"}`),
    html("p", { class: "text" }, skill.principle),
    skill.when_to_apply && html("p", { class: "text muted" }, `When: ${skill.when_to_apply}`),
    part("Its fate", html("ul", { class: "timeline" }, skill.events.map(eventLine))),
    part("Fitness by step", fitness.length ? track(fitness, 0, 1, view.run.thresholds) : html("p", { class: "muted" }, "Too few uses to measure.")),
    effect.length > 0 && part("Effect on success by step", track(effect, -reach, reach, [0])),
    parent && part("Changes from its parent", html("p", { class: "text diff" }, difference(wording(parent), wording(skill)))),
    tree.querySelector("ul") && part("Family", html("ul", { class: "family" }, tree)),
    part("Episodes", html("p", { class: "muted exposure" }, exposure(skill)), skill.episodes.map((key) => transcript(view.run.episodes[key]))),
  ];
}

function eventLine(event) {
  const notes = [
    event.reason && words(event.reason),
    event.delayed_obsolescence && "delayed obsolescence",
    event.failure_category && `${words(event.failure_category)} (labelled by ${event.labelled_by ?? "a model"})`,
  ].filter(Boolean);
  const kind = badge(KINDS[event.kind] ?? event.kind, TONES[event.kind] ?? "");
  const body = html("span", {}, kind, ` ${event.summary}`, notes.length > 0 && html("small", {}, notes.join(" · ")));
  return html("li", {}, html("span", { class: "muted" }, when(event)), body);
}

// Each point is [step, value], and may go on with the two ends of an interval.
function track(points, low, high, guides) {
  const steps = Math.max(view.run.steps, 1);
  const x = (step) => 40 + (545 * step) / steps;
  const y = (value) => 118 - (110 * (value - low)) / (high - low);
  const rule = (value, kind) => [
    svg("line", { class: kind, x1: x(0), x2: x(steps), y1: y(value), y2: y(value) }),
    svg("text", { x: 34, y: y(value) + 4, "text-anchor": "end" }, value),
  ];
  const outline = (column) => points.map((point) => `${x(point[0])},${y(point[column] ?? point[1])}`);
  const ticks = new Set([0, 1, 2, 3, 4].map((quarter) => Math.round((steps * quarter) / 4)));
  return svg(
    "svg",
    { class: "track", viewBox: "0 0 600 140", role: "img" },
    [low, high].flatMap((value) => rule(value, "")),
    guides.flatMap((value) => rule(value, "guide")),
    [...ticks].map((step) => svg("text", { x: x(step), y: 135, "text-anchor": "middle" }, step)),
    svg("polygon", { points: [...outline(2), ...outline(3).reverse()].join(" ") }),
    svg("polyline", { points: outline(1).join(" ") }),
    points.map(([step, value]) => svg("circle", { cx: x(step), cy: y(value), r: 3 }, svg("title", {}, `step ${step}: ${fixed(value)}`))),
  );
}

// By the longest common subsequence of words.
function difference(before, after) {
  const [a, b] = [before, after].map((text) => text.match(/\n|[^\S\n]*\S+|[^\S\n]+/g) ?? []);
  if (a.length * b.length > MAX_DIFF_CELLS) return [html("del", {}, before), html("ins", {}, after)];
  const common = Array.from({ length: a.length + 1 }, () => new Uint16Array(b.length + 1));
  for (let i = a.length - 1; i >= 0; i--)
    for (let j = b.length - 1; j >= 0; j--)
      common[i][j] = a[i] === b[j] ? common[i + 1][j + 1] + 1 : Math.max(common[i + 1][j], common[i][j + 1]);
  const pieces = [];
  for (let i = 0, j = 0; i < a.length || j < b.length; ) {
    if (a[i] === b[j]) pieces.push((i++, b[j++]));
    else if (j === b.length || (i < a.length && common[i + 1][j] >= common[i][j + 1])) pieces.push(html("del", {}, a[i++]));
    else pieces.push(html("ins", {}, b[j++]));
  }
  return pieces;
}

function family(selected) {
  const line = new Set();
  let root = selected;
  // An imported library can name parents in a circle.
  for (let skill = selected; skill && !line.has(skill); skill = view.byId.get(skill.parent)) line.add((root = skill));
  const branch = (skill) => {
    const children = view.run.skills.filter((child) => child.parent === skill.id && child !== root);
    return html(
      "li",
      {},
      html("button", { "aria-current": skill === selected, click: () => showSkill(skill) }, skill.name),
      " ",
      badge(skill.state),
      html("span", { class: "muted" }, ` ${skill.id}${skill.warm ? ` · fitness ${fixed(skill.fitness)}` : ""}`),
      children.length > 0 && html("ul", {}, children.map(branch)),
    );
  };
  return branch(root);
}

function exposure({ shown, withheld }) {
  if (!shown[0]) return "It was shown in no training episode.";
  const rate = ([episodes, successes]) => `${episodes} (${Math.round((100 * successes) / episodes)}% succeeded)`;
  const without = withheld[0] ? `, and withheld from ${rate(withheld)}` : "";
  return `Shown in ${rate(shown)}${without}. These are its first and last success and failure.`;
}

function transcript(episode) {
  const names = episode.skills.map((id) => view.byId.get(id)?.name ?? id);
  const turns = html("div");
  const unpack = async () => {
    const bytes = Uint8Array.from(atob(episode.turns), (character) => character.charCodeAt(0));
    const pairs = await new Response(new Response(bytes).body.pipeThrough(new DecompressionStream("deflate"))).json();
    turns.replaceChildren(...pairs.flatMap(([seen, reply]) => [html("p", { class: "text" }, seen), html("p", { class: "text reply" }, reply)]));
  };
  return html(
    "details",
    { toggle: unpack },
    html("summary", {}, badge(episode.success ? "success" : "failure"), html("span", { class: "muted" }, ` ${when(episode)} `), episode.task),
    html("p", { class: "muted" }, `Skills shown: ${names.join("; ")}`),
    turns,
    episode.omitted > 0 && html("p", { class: "muted" }, `${episode.omitted} more turns are in the run's episodes folder.`),
    html("p", { class: "text" }, episode.end),
  );
}

function save(figure, kind) {
  const image = figure.querySelector("img");
  let href = image.src;
  if (kind === "png") {
    const canvas = html("canvas", { width: 3 * image.naturalWidth, height: 3 * image.naturalHeight });
    canvas.getContext("2d").drawImage(image, 0, 0, canvas.width, canvas.height);
    href = canvas.toDataURL();
  }
  html("a", { href, download: `${figure.dataset.name}.${kind}` }).click();
}

function sortBy(button) {
  view.direction = view.sort === button.dataset.sort ? -view.direction : 1;
  view.sort = button.dataset.sort;
  all("[aria-sort]").forEach((header) => header.removeAttribute("aria-sort"));
  button.parentElement.setAttribute("aria-sort", view.direction > 0 ? "ascending" : "descending");
  showTable();
}

all("[data-save]").forEach((button) => (button.onclick = () => save(button.closest("figure"), button.dataset.save)));
all("[data-sort]").forEach((button) => (button.onclick = () => sortBy(button)));
find("#search").oninput = find("#state").onchange = showTable;
find("#run").onchange = (event) => showRun(event.target.selectedIndex);
showRun(find("#run").selectedIndex);
