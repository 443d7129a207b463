// The findings, each with a link to its evidence, and the job in a few figures.

import { el, fill, table } from "./dom.js";
import { linkTo } from "./route.js";
import { capitalised, duration, number } from "./words.js";

const NO_FAULT = ["idle", "late", "different_builds", "jit", "incomplete"];
const STOPPED = ["oom", "mismatch", "crash", "hang"];

/** @param {JobReport} report */
export function culprits(report) {
  return new Set(report.findings.flatMap((finding) => (NO_FAULT.includes(finding.kind) ? [] : finding.ranks)));
}

/** @param {Finding} finding @param {JobReport} report @param {Heat | null} heat @returns {Changes | null} */
function evidenceOf({ kind, cause, ranks: [rank], evidence }, report, heat) {
  if (kind === "leak" || kind === "oom") return { memory: rank, at: "memory" };
  if (kind === "hang" || kind === "idle" || kind === "mismatch") return { at: "stacks" };
  if (kind === "incomplete") return { at: "gaps" };
  if (cause === "network") return { at: "collectives" };
  if (kind === "imbalance" || kind === "late") return { at: "ranks" };
  if (kind !== "straggler") return null;
  const outlier = heat?.layers[0]?.outliers.find((outlier) => outlier.rank === rank);
  const step = outlier?.step ?? evidence?.last_step ?? report.steps?.last;
  return step === undefined ? { at: "ranks" } : { rank, step, beside: undefined, at: "timeline" };
}

/** @param {Finding} finding @param {number} at @param {Changes | null} target */
function findingBlock(finding, at, target) {
  const tone = NO_FAULT.includes(finding.kind) ? "remark" : STOPPED.includes(finding.kind) ? "grave" : "warning";
  const facts = Object.entries(finding.evidence ?? {}).filter(([name, value]) => value !== null && name !== "stacks");
  const rows = facts.map(([name, value]) => {
    const text = name.endsWith("_ns") && typeof value === "number" ? duration(value) : JSON.stringify(value);
    return [name.replace(/_ns$/, "").replaceAll("_", " "), el("code", {}, text.slice(0, 2000))];
  });
  return el(
    "article",
    { class: `finding ${tone}` },
    el("span", { class: "badge" }, capitalised(finding.kind.replace("_", " ").replace("oom", "out of memory"))),
    el("p", { class: "summary" }, finding.summary),
    target && el("a", { ...linkTo(target), class: at ? "button" : "button primary" }, "Show the evidence"),
    el("p", { class: "action" }, el("b", {}, "Do: "), finding.action),
    el(
      "details",
      { "data-key": `finding ${finding.kind} ${finding.ranks[0]}` },
      el("summary", {}, "Figures and query"),
      rows.length > 0 && table(["Figure", "Value"], rows),
      el("pre", {}, finding.query),
    ),
  );
}

/** @param {JobReport} report */
function figures({ ranks, steps, slowdown, findings }) {
  const lost = findings[0]?.lost_ns;
  const all = [
    [ranks[0].rank === null ? "Processes" : "Ranks", number(ranks.length)],
    ["Steps", steps && number(steps.count)],
    ["Median step", steps && duration(steps.median_ns)],
    ["Slowdown", steps && slowdown && `${slowdown.toFixed(2)}×`],
    ["Time lost", lost && duration(lost)],
  ];
  const known = all.filter(([, value]) => value);
  const each = known.map(([name, value]) => el("div", {}, el("dt", {}, `${name}`), el("dd", {}, `${value}`)));
  return el("dl", { class: "figures" }, ...each);
}

/** @param {HTMLElement} box @param {JobReport} report @param {Heat | null} heat */
export function drawVerdict(box, report, heat) {
  const findings = report.findings.filter((finding) => finding.kind !== "incomplete");
  const allClear = el(
    "article",
    { class: "finding clear" },
    el("span", { class: "badge" }, "No fault"),
    el("p", { class: "summary" }, report.verdict),
    report.findings.length > 0 && el("a", { ...linkTo({ at: "gaps" }), class: "button" }, "Show the holes"),
  );
  const blocks = findings.map((finding, at) => findingBlock(finding, at, evidenceOf(finding, report, heat)));
  fill(box, ...(blocks.length ? blocks : [allClear]), figures(report));
}
