// The import dialog. It shows the server's plan, and nothing changes until the user confirms it.
import { $, api, badge, element, handler, notify } from "./common.js";

const MAX_ROWS = 500;
let file = null;
let previews = 0;

const send = (dryRun) => api("POST", "import", { name: file.name, on_clash: $("on-clash").value, dry_run: dryRun }, file);

async function preview() {
  const asked = ++previews;
  $("import-confirm").disabled = true;
  const plan = await send(true);
  if (asked !== previews) return; // A later choice has overtaken this one.
  // What needs a decision comes first, so that a long list cannot hide it.
  const rank = (skill) => 2 * (skill.action === "change") + skill.clash;
  const skills = plan.skills.toSorted((one, other) => rank(other) - rank(one));
  const rows = [
    ...plan.problems.slice(0, MAX_ROWS).map((problem) => element("li", { className: "error" }, `Left out: ${problem}`)),
    ...skills.slice(0, MAX_ROWS).map(row),
  ];
  const more = plan.problems.length + skills.length - rows.length;
  $("import-title").textContent = `Import ${file.name}`;
  $("import-counts").textContent = `This will add ${plan.add}, change ${plan.change} and skip ${plan.skip} skills.`;
  $("import-choice").hidden = $("on-clash").value === "keep-both" && !skills.some((skill) => skill.clash);
  $("import-plan").replaceChildren(...rows, ...(more ? [element("li", { className: "muted" }, `and ${more} more`)] : []));
  $("import-confirm").disabled = !plan.changed;
  if (!$("import-dialog").open) $("import-dialog").showModal();
}

function row({ action, name, files, reason }) {
  const notes = [files ? `with ${files} of its own files` : "", reason].filter(Boolean).join("; ");
  return element("li", {}, badge(action), name, " ", element("span", { className: "muted" }, notes));
}

// A preview under way must not reopen it. The dialog's close event comes too late: a new one may have begun.
function dismiss() {
  ++previews;
  $("import-dialog").close();
}

// The notice lies behind the dialog, so a failure closes it.
const inDialog = (action) =>
  handler(async () => {
    try {
      await action();
    } catch (error) {
      dismiss();
      throw error;
    }
  });

export function offerImport(afterwards) {
  $("import").onclick = () => $("file").click();
  $("file").onchange = inDialog(async () => {
    [file] = $("file").files;
    $("file").value = "";
    $("on-clash").value = "keep-both";
    if (file) await preview();
  });
  $("on-clash").onchange = inDialog(preview);
  $("import-cancel").onclick = $("import-dialog").oncancel = dismiss;
  $("import-confirm").onclick = inDialog(async () => {
    $("import-confirm").disabled = true;
    const done = await send(false);
    dismiss();
    await afterwards();
    notify(`Added ${done.add}, changed ${done.change} and skipped ${done.skip} skills from ${file.name}.`);
  });
}
