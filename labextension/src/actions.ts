import { count, fewest, formatBytes, formatPids } from './format';
import type { Store } from './store';
import type { Action, Answer, Holder, Remedy, Snapshot } from './types';

export interface Question {
  title: string;
  items: { name: string; facts: string }[];
  code?: string;
  consequences: string[];
  accept: string;
}

/** What the sidebar and the widget each supply to the view that they share. */
export interface Host {
  confirm(question: Question): Promise<boolean>;
  isCurrent(holder: Holder): boolean;
  open?(path: string, cellId?: string): void;
}

export const WORKING: Answer = { status: 'working', message: 'Working…' };
export const QUEUED: Answer = { status: 'queued', message: 'Queued until the running cell ends.' };
const PATIENCE_MS = 1500;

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

/** The buttons' work: ask where something can be lost, act, and show the outcome. */
export class Actions {
  private readonly unanswered = new Map<string, { body: string; answer: Promise<Answer> }>();

  constructor(
    private readonly store: Store,
    private readonly host: Host,
  ) {}

  free(holder: Holder): Promise<Answer> {
    return this.run(holder, 'free', { all: false });
  }

  limit(holder: Holder, limit: string): Promise<Answer> {
    return this.run(holder, 'limit', { limit });
  }

  park(holder: Holder, action: 'park' | 'unpark'): Promise<Answer> {
    return this.run(holder, action, {});
  }

  async freeAll(holder: Holder): Promise<void> {
    // Cells may have run since the list on screen was made, and the question must name all that goes.
    const { kept } = await this.free(holder);
    if (!kept?.length) return;
    const confirmed = await this.host.confirm({
      title: `Drop these from ${holder.name}?`,
      items: fewest(kept, 12).map(({ label, bytes }) => ({
        name: label,
        facts: formatBytes(bytes),
      })),
      consequences: ['Each may be the only copy of a result. Your variables stay.'],
      accept: 'Drop',
    });
    if (confirmed) await this.run(holder, 'free', { all: true });
  }

  /** The holder that a remedy's button acts on, if this user may press it. */
  target(holder: Holder, { button }: Remedy): Holder | undefined {
    const found = this.store.snapshot?.holders.find(
      each => each.id === (button?.holder ?? holder.id),
    );
    return button && found?.actions.includes(button.command) ? found : undefined;
  }

  async apply(holder: Holder, remedy: Remedy, what?: Question['items'][number]): Promise<void> {
    const target = this.target(holder, remedy);
    if (!target || !remedy.button) return;
    const { command, body } = remedy.button;
    if (command === 'stop') return this.end(target, command);
    if (command === 'restart')
      return this.end(target, command, `Then run this first: ${remedy.remedy.split('  #')[0]}`);
    if (command === 'free' && (body.names?.length || body.all || remedy.loses)) {
      const confirmed = await this.host.confirm({
        title: `Release memory in ${target.name}?`,
        items: what ? [what] : [],
        code: remedy.remedy.split('  #')[0],
        consequences: [remedy.loses ? `You lose ${remedy.loses}.` : 'Nothing is lost.'],
        accept: 'Release',
      });
      if (!confirmed) return;
      // A cell may have given these names other values while the question was open.
      await this.store.refresh(true);
      if (this.target(holder, remedy)?.changes !== target.changes) {
        return this.announce({
          status: 'refused',
          message: 'A cell has run since you were asked, so nothing was released.',
        });
      }
    }
    await this.run(target, command, body);
  }

  async end(shown: Holder, action: 'stop' | 'restart', advice = ''): Promise<void> {
    await this.store.refresh(true); // so that the question names the processes of this moment
    const holder = this.store.snapshot?.holders.find(each => each.id === shown.id);
    if (!holder) return this.announce({ status: 'refused', message: `${shown.name} is gone.` });
    const verb = action === 'stop' ? 'Stop' : 'Restart';
    const detached = holder.stray ? [] : holder.detached_pids;
    const confirmed = await this.host.confirm({
      title: `${verb} ${holder.name}?`,
      items: [this.describe(holder)],
      consequences: [
        holder.stray ?? holder.note ?? '',
        holder.state === 'busy' ? 'It is busy.' : '',
        holder.kind === 'kernel' ? 'All its variables will be lost.' : 'Unsaved work will be lost.',
        detached.length ? `What it has detached (${formatPids(detached)}) will remain.` : '',
        advice,
      ].filter(Boolean),
      accept: verb,
    });
    if (!confirmed) return;
    this.announce({
      ...WORKING,
      message: `${verb === 'Stop' ? 'Stopp' : verb}ing ${holder.name}…`,
    });
    this.announce(await this.store.backend.act(holder.id, action, { pids: holder.pids }));
    await this.store.refresh(true);
  }

  async stopStrays(): Promise<void> {
    await this.store.refresh(true);
    const { snapshot, failure } = this.store;
    const broken = snapshot?.problems.some(({ code }) => !['no-driver', 'no-gpu'].includes(code));
    if (failure || !snapshot || snapshot.stale || (broken && snapshot.devices.length === 0)) {
      const silent = failure ? 'server' : 'driver';
      const message = `Cannot tell whether there are strays, as the ${silent} is not answering.`;
      return this.announce({ status: 'refused', message });
    }
    const all = stoppableStrays(snapshot);
    const strays = all.filter(stray => !leftOutBecause(stray));
    const leftOut = all.flatMap(stray => leftOutBecause(stray) ?? []);
    if (strays.length === 0) {
      return this.announce({ status: 'refused', message: leftOut.join(' ') || 'No strays.' });
    }
    const confirmed = await this.host.confirm({
      title: `Stop ${count(strays.length, 'stray')}?`,
      items: strays.map(stray => this.describe(stray)),
      consequences: [...new Set(strays.map(stray => stray.stray ?? '')), ...leftOut],
      accept: 'Stop',
    });
    if (!confirmed) return;
    this.announce({ ...WORKING, message: 'Stopping strays…' });
    const answers = [];
    for (const { id, pids } of strays) {
      answers.push(await this.store.backend.act(id, 'stop', { pids, bulk: true }));
    }
    this.announce({
      status: answers.every(answer => answer.status === 'done') ? 'done' : 'refused',
      message: answers.map(answer => answer.message).join(' '),
      freed: answers.reduce((sum, answer) => sum + (answer.freed ?? 0), 0),
    });
    await this.store.refresh(true);
  }

  announce(answer: Answer | null): void {
    this.store.announcement = answer;
    this.store.changed();
  }

  dismiss(holder: Holder): void {
    this.store.answers.delete(holder.id);
    this.store.changed();
  }

  private describe(holder: Holder): Question['items'][number] {
    const suspected = (this.store.snapshot?.devices ?? [])
      .filter(device => holder.devices[device.uuid ?? '']?.source === 'unattributed')
      .reduce((sum, device) => sum + (device.unattributed ?? 0), 0);
    const memory = suspected ? `up to ${formatBytes(suspected)}` : formatBytes(holder.bytes);
    const pids = holder.pids.length ? `, ${formatPids(holder.pids)}` : '';
    return { name: holder.name, facts: `GPU memory: ${memory}${pids}` };
  }

  /** A second click gets the outcome of the first, which a second Free would replace with nothing. */
  private run(holder: Holder, action: Action, body: object): Promise<Answer> {
    const key = `${action} ${holder.id}`;
    const earlier = this.unanswered.get(key);
    if (earlier?.body === JSON.stringify(body)) return earlier.answer;
    const answer: Promise<Answer> = this.send(holder, action, body).finally(() => {
      if (this.unanswered.get(key)?.answer === answer) this.unanswered.delete(key);
    });
    this.unanswered.set(key, { body: JSON.stringify(body), answer });
    return answer;
  }

  private async send(holder: Holder, action: Action, body: object): Promise<Answer> {
    const show = (answer: Answer): void => {
      this.store.answers.set(holder.id, answer);
      this.store.changed();
    };
    show(WORKING);
    // A server says that it has queued something. A busy kernel's comm just stays silent.
    const timer = this.store.polls ? undefined : window.setTimeout(show, PATIENCE_MS, QUEUED);
    const answer = await this.store.backend.act(holder.id, action, body);
    window.clearTimeout(timer);
    // A poll may have brought the outcome of the queued action first.
    if (answer.status !== 'queued' || this.store.answers.get(holder.id) === WORKING) show(answer);
    await this.store.refresh();
    return answer;
  }
}
