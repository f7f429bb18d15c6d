import type { Device, GpuRecord, Holder, Remedy } from './types';

const KIB = 1024;
const MIB = KIB * KIB;
const NOTABLE = 4 * MIB;

/** A tie goes to the even digit, as in Python, so that a size reads the same everywhere. */
function round(value: number): number {
  const nearest = Math.round(value);
  return nearest - value === 0.5 && nearest % 2 !== 0 ? nearest - 1 : nearest;
}

export function formatBytes(bytes: number | null): string {
  if (bytes === null) return 'unknown';
  const size = Math.abs(bytes);
  if (size >= 1023.5 * MIB) return `${(round((10 * bytes) / KIB / MIB) / 10).toFixed(1)} GiB`;
  if (size >= 1023.5 * KIB) return `${round(bytes / MIB)} MiB`;
  return size >= KIB ? `${round(bytes / KIB)} KiB` : `${bytes} B`;
}

export function formatChange(bytes: number): string {
  return (bytes < 0 ? '−' : '+') + formatBytes(Math.abs(bytes));
}

/** What a cell did to the memory, or nothing if that was not notable. */
export function formatMark(gpus: GpuRecord[]): string {
  const sum = (figure: (gpu: GpuRecord) => number) => gpus.reduce((n, gpu) => n + figure(gpu), 0);
  const [change, peak] = [sum(gpu => gpu.change), sum(gpu => gpu.peak)];
  const spike = peak - sum(gpu => gpu.in_use) + Math.min(change, 0);
  const bound = gpus.every(gpu => gpu.exact) ? '' : 'at least ';
  return [
    Math.abs(change) >= NOTABLE && formatChange(change),
    spike >= NOTABLE && `peak ${bound}${formatBytes(peak)}`,
  ]
    .filter(Boolean)
    .join(', ');
}

export function formatDuration(seconds: number): string {
  if (seconds >= 2 * 86400) return `${Math.floor(seconds / 86400)} d`;
  if (seconds >= 3600) return `${Math.floor(seconds / 3600)} h`;
  return seconds >= 60 ? `${Math.floor(seconds / 60)} min` : `${Math.floor(seconds)} s`;
}

export function formatState({ state, idle_seconds: idle }: Holder): string {
  return idle !== null && idle >= 60 ? `${state} ${formatDuration(idle)}` : (state ?? '');
}

export function formatPids(pids: number[]): string {
  return `${pids.length > 1 ? 'pids' : 'pid'} ${pids.join(', ')}`;
}

export function count(amount: number, noun: string): string {
  return `${amount} ${noun}${amount === 1 ? '' : 's'}`;
}

/** The share of a GPU that can be allocated and has been. */
export function fullness({ used, free }: Device): number | null {
  return used === null || free === null || used + free === 0 ? null : used / (used + free);
}

/** A long name with its middle left out. */
export function shorten(name: string, most = 24): string {
  return name.length > most ? `${name.slice(0, most - 10)}…${name.slice(-9)}` : name;
}

/** A remedy's button names what it acts on, and ends in an ellipsis if it asks first. */
export function remedyLabel({ button, loses }: Remedy, target: Holder): string {
  const holder = shorten(target.name);
  const [first, ...more] = button?.body.names ?? [];
  const names = first && shorten(first) + (more.length ? ` and ${more.length} more` : '');
  switch (button?.command) {
    case 'limit':
      return `Raise the limit to ${button.body.limit}`;
    case 'park':
      return `Park ${names ?? holder}`;
    case 'free':
      if (names || button.body.all) return `Release ${names ?? 'the outputs'}…`;
      return (button.holder ? `Free ${holder}` : 'Free') + (loses ? '…' : '');
    default:
      return `${button?.command === 'stop' ? 'Stop' : 'Restart'} ${holder}…`;
  }
}

/** The first few, and the rest as one. */
export function fewest<T extends { label: string; bytes: number }>(items: T[], most: number) {
  const rest = items.length > most + 1 ? items.slice(most) : [];
  const bytes = rest.reduce((sum, each) => sum + each.bytes, 0);
  return rest.length ? [...items.slice(0, most), { label: `${rest.length} more`, bytes }] : items;
}
