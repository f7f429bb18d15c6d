import type { Device, Holder, Snapshot } from '../src/types';

export function device(changes: Partial<Device> = {}): Device {
  const sizes = { total: 100, reserved: 0, used: 50, free: 50, unattributed: 0 };
  const rest = { utilization: 0, error: null, shared: false };
  return { index: 0, uuid: 'GPU-0', name: 'GPU', ...sizes, ...rest, ...changes };
}

export function holder(id: string, changes: Partial<Holder> = {}): Holder {
  return {
    id,
    kind: 'kernel',
    name: id,
    user: null,
    pids: [1],
    kernel_id: id,
    state: 'idle',
    idle_seconds: null,
    stray: null,
    actions: [],
    bytes: 1,
    host_bytes: null,
    devices: {
      'GPU-0': {
        bytes: 1,
        source: 'driver',
        allocated: null,
        cached: null,
        limit: null,
        counted_at: null,
        parked: 0,
      },
    },
    path: null,
    note: null,
    limit: null,
    limit_problem: null,
    unavailable: {},
    detached_pids: [],
    foreign: false,
    current: false,
    parked_bytes: 0,
    idle_park_seconds: null,
    ...changes,
  };
}

export function snapshot(holders: Holder[] = [], changes: Partial<Snapshot> = {}): Snapshot {
  const head = { schema: 1, time: 0, stale: false, age: 0, problems: [] };
  const panel = { protocol: 0, menu: [], strays: { idle: [], left_out: [], obstacle: null } };
  return { ...head, ...panel, devices: [device()], holders, ...changes };
}
