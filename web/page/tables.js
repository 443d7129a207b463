// The sections that are plain tables and lists: kernels, collectives, stacks and gaps.

import { bar, clipped, el, fill, legend, note, swatch, table } from "./dom.js";
import { linkTo } from "./route.js";
import { culprits } from "./verdict.js";
import { capitalised, counted, duration, moment, number, percent, rankList } from "./words.js";

const FEW_KERNELS = 10;
const FEW_GROUPS = 8;
const MAX_GROUPS = 2000;

/** @param {HTMLElement} box @param {JobReport} report */
export function drawKernels(box, { kernels }) {
  const rows = kernels
    .slice(0, FEW_KERNELS)
    .map(({ name, category, count, total_ns, share }) => [
      clipped(name),
      number(count),
      duration(total_ns),
      percent(share),
      bar([share / kernels[0].share, category === "compute" ? "compute" : "waiting"]),
    ]);
  fill(box, rows.length ? table(["Name", ">Runs", ">All ranks", ">Share", ""], rows) : note("No kernel was recorded."));
}

/** @param {Section} section @param {JobReport} report @param {View} view */
export function drawCollectives({ tools, body }, { collectives }, view) {
  if (!collectives.length) return fill(body, note("No collective has per-event rows, which this table needs."));
  const longest = collectives[0].total_ns || 1;
  /** @param {number | null} nanoseconds */
  const time = (nanoseconds) => (nanoseconds === null ? "–" : duration(nanoseconds));
  /** @param {GroupTime} group */
  const row = ({ total_ns: total, wait_ns: wait, transfer_ns: transfer, ...group }) => [
    clipped(group.name ?? group.comm ?? "(not recorded)"),
    el("span", { class: "ranks", title: rankList(group.ranks) }, rankList(group.ranks)),
    group.op,
    number(group.count),
    time(total),
    time(wait),
    time(transfer),
    wait === null
      ? bar([total / longest, "idle"])
      : bar([wait / longest, "waiting"], [(transfer ?? 0) / longest, "copy"]),
    group.bus_bandwidth?.toFixed(1) ?? "–",
    group.last_rank === null ? "–" : `rank ${group.last_rank} (${percent(group.last_share ?? 0)})`,
  ];
  const titles = [
    "Group",
    "Ranks",
    "Operation",
    ">Count",
    ">Total",
    ">Wait",
    ">Transfer",
    "",
    ">Bus GB/s",
    "Waited for most",
  ];
  const shown = collectives.slice(0, view.groups ? MAX_GROUPS : FEW_GROUPS);
  const more = view.groups ? "Show fewer" : `Show ${number(Math.min(MAX_GROUPS, collectives.length))}`;
  const toggle = { ...linkTo({ groups: view.groups ? undefined : "all" }), "data-key": "groups" };
  fill(tools, legend(swatch("waiting", "Wait for the last member"), swatch("copy", "Transfer")));
  fill(
    body,
    table(titles, shown.map(row)),
    el(
      "p",
      { class: "muted small" },
      `Totals for one member, longest first; ${number(shown.length)} of ${number(collectives.length)}. `,
      collectives.length > FEW_GROUPS && el("a", toggle, more),
    ),
  );
}

/** @param {string[]} frames @param {string | null} place */
function frameList(frames, place) {
  const items = frames.map((frame) => el("li", { class: !!place && frame.endsWith(place) && "place" }, frame));
  return frames.length > 0 && el("ol", { class: "frames" }, ...items);
}

/** @param {HTMLElement} box @param {Stacks} stacks @param {JobReport | null} report */
export function drawStacks(box, { groups, groups_left_out: leftOut, without_stack: without }, report) {
  const blocked = report?.findings.flatMap((finding) => finding.evidence?.blocked ?? []) ?? [];
  const waits = blocked.map(({ ranks, operation }) => [ranks, operation]);
  const count = groups.reduce((sum, group) => sum + group.ranks.length, without.length);
  const accused = report ? culprits(report) : new Set();
  /** @param {{ranks: number[]}} group */
  const isAccused = ({ ranks }) => ranks.every((rank) => accused.has(rank));
  const ordered = [...groups].sort((one, other) => +isAccused(other) - +isAccused(one));
  const blocks = ordered.map(({ ranks, place, frames, native_frames: native, taken_ns: [first, last] }, at) =>
    el(
      "details",
      { class: "stack", open: at < 2, "data-key": `stack ${ranks[0]}` },
      el(
        "summary",
        {},
        el("b", {}, `${ranks.length === 1 ? "Rank" : "Ranks"} ${rankList(ranks)}`),
        isAccused({ ranks }) && el("span", { class: "state lost" }, "at fault"),
        el("code", {}, place ?? "(no frames)"),
        bar([ranks.length / count, "compute"]),
        el("span", { class: "muted number" }, `${number(ranks.length)} of ${number(count)}`),
      ),
      frameList(frames, place),
      native.length > 0 &&
        el(
          "details",
          { "data-key": `native ${ranks[0]}` },
          el("summary", {}, "Native frames"),
          frameList(native, null),
        ),
      el("p", { class: "muted small" }, `Taken ${moment(first)}${last - first > 5e9 ? ` to ${moment(last)}` : ""}.`),
    ),
  );
  const remarks = [
    "Each rank's latest stack of its main thread, innermost frame first. Culprits and small groups come first.",
    leftOut > 0 && `${counted(leftOut, "larger group is", "larger groups are")} left out.`,
    without.length > 0 && `There is none of ${without.length === 1 ? "rank" : "ranks"} ${rankList(without)}.`,
  ];
  fill(
    box,
    waits.length > 0 && table(["Blocked ranks", "In"], waits),
    ...blocks,
    groups.length
      ? el("p", { class: "muted small" }, remarks.filter(Boolean).join(" "))
      : note("No stack was taken. Ranks take them when they stall, and on request."),
  );
}

/** @param {HTMLElement} box @param {JobReport} report */
export function drawGaps(box, { findings, detail_share: share, untimed }) {
  const holes = findings.flatMap((finding) => finding.evidence?.holes ?? []);
  const rows = holes.map(({ what, summary }) => [what.replaceAll("_", " "), `${capitalised(summary)}.`]);
  fill(
    box,
    rows.length ? table(["Kind", "What is missing"], rows) : note("No rank or record is known to be missing."),
    untimed && note(untimed.summary),
    share !== null &&
      note(`The verdict read the latest ${percent(share)} of the per-event rows, and summaries for the rest.`),
  );
}
