import type { Device, Holder } from './types';

const KIB = 1024;
const MIB = KIB * KIB;

export function formatBytes(bytes: number | null): string {
  if (bytes === null) return 'unknown';
  if (bytes >= 1023.5 * MIB) return `${(bytes / KIB / MIB).toFixed(1)} GiB`;
  if (bytes >= 1023.5 * KIB) return `${(bytes / MIB).toFixed(0)} MiB`;
  return bytes >= KIB ? `${(bytes / KIB).toFixed(0)} KiB` : `${bytes} B`;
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
