/** What the user is asked before anything can be lost, and what they are told afterwards. */

import { count, fewest, formatBytes, formatPids } from './format';
import type { Answer, Ending, Holder, Remedy, Snapshot } from './types';

export interface Item {
  name: string;
  facts: string;
}

export interface Question {
  title: string;
  items: Item[];
  code?: string;
  consequences: string[];
  accept: string;
}

export function codeOf({ remedy }: Remedy): string {
  return remedy.split('  #')[0] ?? '';
}

function describe(holder: Holder, { devices }: Snapshot): Item {
  const suspected = devices
    .filter(device => holder.devices[device.uuid ?? '']?.source === 'unattributed')
    .reduce((sum, device) => sum + (device.unattributed ?? 0), 0);
  const memory = suspected ? `up to ${formatBytes(suspected)}` : formatBytes(holder.bytes);
  const pids = holder.pids.length ? `, ${formatPids(holder.pids)}` : '';
  return { name: holder.path ?? holder.name, facts: `GPU memory: ${memory}${pids}` };
}

export function toDrop(holder: Holder, kept: NonNullable<Answer['kept']>): Question {
  return {
    title: `Drop these from ${holder.name}?`,
    items: fewest(kept, 12).map(({ label, bytes }) => ({ name: label, facts: formatBytes(bytes) })),
    consequences: ['Each may be the only copy of a result. Your variables stay.'],
    accept: 'Drop',
  };
}

export function toRelease(holder: Holder, remedy: Remedy, what?: Item): Question {
  return {
    title: `Release memory in ${holder.name}?`,
    items: what ? [what] : [],
    code: codeOf(remedy),
    consequences: [remedy.loses ? `You lose ${remedy.loses}.` : 'Nothing is lost.'],
    accept: 'Release',
  };
}

export function toEnd(holder: Holder, shown: Snapshot, action: Ending, advice: string): Question {
  const verb = action === 'stop' ? 'Stop' : 'Restart';
  const detached = holder.stray ? [] : holder.detached_pids;
  return {
    title: `${verb} ${holder.name}?`,
    items: [describe(holder, shown)],
    consequences: [
      holder.stray ?? holder.note ?? '',
      holder.state === 'busy' ? 'It is busy.' : '',
      holder.kind === 'kernel' ? 'All its variables will be lost.' : 'Unsaved work will be lost.',
      detached.length ? `What it has detached (${formatPids(detached)}) will remain.` : '',
      advice,
    ].filter(Boolean),
    accept: verb,
  };
}

/** As on the server, the amount leaves out whatever other holders did meanwhile. */
export function ended(holder: Holder, action: Ending, before: Snapshot, after: Snapshot): Answer {
  const done = `${action === 'stop' ? 'Shut down' : 'Restarted'} ${holder.name}.`;
  const notHeldByOthers = ({ devices, holders }: Snapshot, uuid: string): number =>
    holders
      .filter(other => !other.pids.some(pid => holder.pids.includes(pid)))
      .reduce(
        (rest, other) => rest - (other.devices[uuid]?.bytes ?? 0),
        devices.find(device => device.uuid === uuid)?.used ?? NaN,
      );
  const freed = Object.keys(holder.devices).reduce(
    (sum, uuid) => sum + notHeldByOthers(before, uuid) - notHeldByOthers(after, uuid),
    0,
  );
  if (!(freed > 0) || before.stale || after.stale) return { status: 'done', message: done };
  return { status: 'done', message: `${done} The GPU got back ${formatBytes(freed)}.`, freed };
}

export function stoppableStrays(snapshot: Snapshot | null): Holder[] {
  return (snapshot?.holders ?? []).filter(each => each.stray && each.actions.includes('stop'));
}

/** Why a stray is not stopped in bulk. The server checks the same again. */
function leftOutBecause({ name, kind, state }: Holder): string | null {
  if (state === 'busy') return `${name} is still working, and is left out.`;
  if (kind === 'kernel' && state !== 'idle')
    return `${name} may be running a cell, and is left out.`;
  return null;
}

export function idleStrays(snapshot: Snapshot | null): Holder[] {
  return stoppableStrays(snapshot).filter(stray => !leftOutBecause(stray));
}

function leftOut(snapshot: Snapshot): string[] {
  return stoppableStrays(snapshot).flatMap(stray => leftOutBecause(stray) ?? []);
}

/** Why a bulk stop has nothing to do, or null if it has. No snapshot means no server. */
export function noStrays(snapshot: Snapshot | null): Answer | null {
  const broken = snapshot?.problems.some(({ code }) => !['no-driver', 'no-gpu'].includes(code));
  if (!snapshot || snapshot.stale || (broken && snapshot.devices.length === 0)) {
    const silent = snapshot ? 'driver' : 'server';
    const message = `Cannot tell whether there are strays, as the ${silent} is not answering.`;
    return { status: 'refused', message };
  }
  if (idleStrays(snapshot).length > 0) return null;
  const message = leftOut(snapshot).join('\n');
  return message ? { status: 'refused', message } : { status: 'done', message: 'No strays.' };
}

export function toStopStrays(snapshot: Snapshot): Question {
  const strays = idleStrays(snapshot);
  return {
    title: `Stop ${count(strays.length, 'stray')}?`,
    items: strays.map(stray => describe(stray, snapshot)),
    consequences: [...new Set(strays.map(stray => stray.stray ?? '')), ...leftOut(snapshot)],
    accept: 'Stop',
  };
}
