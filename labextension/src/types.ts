/** The server's JSON. Sizes are in bytes, and null is unknown. */

export type Action = 'free' | 'limit' | 'why' | 'restart' | 'stop';

export interface Device {
  index: number;
  uuid: string | null;
  name: string;
  total: number | null;
  reserved: number | null;
  used: number | null;
  free: number | null;
  unattributed: number | null;
  utilization: number | null;
  error: string | null;
  shared: boolean;
}

export interface Use {
  bytes: number | null;
  source: string;
  allocated: number | null;
  cached: number | null;
  limit: number | null;
}

export interface Holder {
  id: string;
  kind: string;
  name: string;
  user: string | null;
  pids: number[];
  kernel_id: string | null;
  state: string | null;
  idle_seconds: number | null;
  stray: string | null;
  actions: string[];
  bytes: number | null;
  host_bytes: number | null;
  devices: Record<string, Use>;
  path: string | null;
  note: string | null;
  limit: string | null;
  limit_problem: string | null;
  unavailable: Record<string, string>;
  detached_pids: number[];
  foreign: boolean;
  current: boolean;
  deferred?: (Answer & { time: number }) | null;
}

export interface Snapshot {
  time: number;
  stale: boolean;
  age: number;
  problems: { code: string; message: string }[];
  devices: Device[];
  holders: Holder[];
}

export interface Part {
  kind: string;
  label: string;
  bytes: number;
  detail: string;
  remedy: string;
}

export interface Answer {
  status: string;
  message: string;
  freed?: number | null;
  notes?: string[];
  kept?: { label: string; bytes: number }[];
  needs_restart?: boolean;
  devices?: { uuid: string; parts: Part[] }[];
}
