// The answers of /api/page/, as far as the page reads them. They mirror analysis/src/views and docs/report.md.

declare const echarts: typeof import("echarts");

type Range2 = [number, number];
type Child = Node | string | null | undefined | false;
type Section = Record<"heading" | "tools" | "body", HTMLElement>;
type View = Record<string, string | undefined>;
type Changes = Record<string, string | number | undefined>;

interface Attempt {
  job: string;
  attempt: number;
  state: "running" | "silent" | "lost" | "exited";
  ranks: number;
  world_size: number | null;
  processes: number;
  hosts: number;
  started_ns: number;
  last_seen_ns: number;
  rows: number;
  dropped: number;
}

interface Finding {
  kind: string;
  ranks: number[];
  cause: string;
  summary: string;
  lost_ns: number | null;
  action: string;
  query: string;
  evidence: {
    last_step?: number;
    blocked?: { operation: string; ranks: string }[];
    holes?: { what: string; summary: string }[];
  } | null;
}

interface RankReport {
  rank: number | null;
  pid: number | null;
  node: string | null;
  span_ns: number | null;
  idle_ns: number | null;
  compute_ns: number | null;
  exposed_communication_ns: number | null;
  exposed_copy_ns: number | null;
  host_during_idle_ns: Record<string, number>;
  waiting_ns: number | null;
  waiting_share: number | null;
  data_ns: number | null;
  step_ns: number | null;
}

interface GroupTime {
  comm: string | null;
  name: string | null;
  op: string;
  ranks: number[];
  count: number;
  total_ns: number;
  wait_ns: number | null;
  transfer_ns: number | null;
  bus_bandwidth: number | null;
  last_rank: number | null;
  last_share: number | null;
}

interface JobReport {
  verdict: string;
  findings: Finding[];
  slowdown: number | null;
  steps: { count: number; last: number; median_ns: number; changes: { step: number }[] } | null;
  ranks: RankReport[];
  kernels: { name: string; category: string; count: number; total_ns: number; share: number }[];
  collectives: GroupTime[];
  memory: { rank: number | null; pid: number | null; peak_bytes: number }[];
  detail_share: number | null;
  untimed: { share: number; summary: string } | null;
}

interface Layer {
  measure: "own" | "compute" | "host" | "step";
  cells: (number | null)[];
  ranks: number[];
  steps: number[];
  scale: Range2;
  outliers: { rank: number; node: string | null; excess: number; step: number }[];
}

interface Heat {
  has_ranks: boolean;
  rows: Range2[];
  columns: Range2[];
  layers: Layer[];
  times: { step: number; median_ns: number; slowest_ns: number }[];
  exact_share: number;
  is_cut: boolean;
  classes: number;
}

type Lane = "compute" | "communication" | "copy" | "collective" | "range" | "call";

interface Side {
  rank: number;
  node: string | null;
  start_ns: number;
  duration_ns: number;
  spans: [Lane, number, number, number][];
  left_out: number;
}

interface Timeline {
  step: number;
  sides: Side[];
  names: string[];
  is_aligned: boolean;
  totals: { lane: Lane; name: number; total_ns: Range2 }[];
  from_summaries: boolean;
  nearest_detail: number | null;
}

interface HeapHistory {
  allocator: string;
  space: string | null;
  device: number | null;
  total_bytes: number | null;
  owners: (string | null)[];
  points: {
    time_ns: number;
    step: number | null;
    bytes: number[];
    allocated_bytes: number;
    peak_bytes: number;
    reserved_bytes: number | null;
    was_refused: boolean;
  }[];
}

interface Memory {
  rank: number;
  heaps: HeapHistory[];
}

interface Stacks {
  groups: { ranks: number[]; place: string | null; frames: string[]; native_frames: string[]; taken_ns: Range2 }[];
  groups_left_out: number;
  without_stack: number[];
}

interface Answers {
  jobs: { attempts: Attempt[]; left_out: string[] };
  attempts: Attempt[];
  report: JobReport;
  heat: Heat;
  timeline: Timeline;
  memory: Memory;
  stacks: Stacks;
}

interface Saved extends Pick<Answers, "attempts" | "report" | "heat" | "stacks"> {
  timelines: Timeline[];
  memories: Memory[];
}

/** `show` follows the URL, and `poll` asks the server what is new. */
interface Page {
  element: HTMLElement;
  show(view: View): Promise<void>;
  poll(): Promise<void>;
}
