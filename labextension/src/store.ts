import { type Backend, BackendError, type Failure } from './backend';
import { fullness } from './format';
import type { Answer, Holder, Snapshot } from './types';

const HISTORY_SECONDS = 300;
const COLOURS = 8;
const ANNOUNCEMENT_SECONDS = 120;
/** A queued action's outcome can be read, even though the next cell starts at once. */
const READING_SECONDS = 15;

export interface Point {
  time: number;
  fullness: number;
}

/** What the views show. It polls only while one of them is visible, and the page is too. */
export class Store {
  snapshot: Snapshot | null = null;
  failure: Failure | null = null;
  /** The outcome of an action whose row may be gone. */
  announcement: Answer | null = null;
  readonly history = new Map<string, Point[]>();
  readonly answers = new Map<string, Answer>();
  /** A holder keeps its colour for life, whatever its rank. */
  readonly colours = new Map<string, number>();

  private intervalMs = 2000;
  private readonly deferred = new Map<string, number>();
  private readonly expiries = new Map<string, { changes?: number | null; notBefore: number }>();
  private isOutdated = (): boolean => false;
  private readonly listeners = new Set<() => void>();
  private readonly watchers = new Set<unknown>();
  private timer: number | undefined;
  private polling = false;

  /** A store that does not poll is fed through `accept`. */
  constructor(
    readonly backend: Backend,
    readonly polls = true,
  ) {}

  subscribe(listener: () => void): () => void {
    this.listeners.add(listener);
    return () => this.listeners.delete(listener);
  }

  changed(): void {
    this.listeners.forEach(listener => listener());
  }

  find(id: string): Holder | undefined {
    return this.snapshot?.holders.find(holder => holder.id === id);
  }

  announce(answer: Answer | null): void {
    const until = (this.snapshot?.time ?? 0) + ANNOUNCEMENT_SECONDS;
    const isFinal = answer?.status === 'done' || answer?.status === 'refused';
    this.announcement = answer;
    this.isOutdated = () => isFinal && (this.snapshot?.time ?? 0) > until;
    this.changed();
  }

  /** Announce a state, such as "No strays", for as long as `tell` would say the same. */
  announceWhileTrue(tell: () => Answer | null): void {
    this.announce(tell());
    const isOld = this.isOutdated;
    this.isOutdated = () => isOld() || tell()?.message !== this.announcement?.message;
  }

  answer(id: string, answer: Answer | null): void {
    if (answer) this.answers.set(id, answer);
    else this.answers.delete(id);
    this.expiries.delete(id);
    this.changed();
  }

  /** An answer describes the kernel as it was, so "pending" must not outlive the import. */
  expireAfterNextCell(id: string, notBefore = 0): void {
    const status = this.answers.get(id)?.status;
    if ((status === 'done' || status === 'refused') && !this.expiries.has(id))
      this.expiries.set(id, { changes: this.find(id)?.changes, notBefore });
  }

  setInterval(seconds: number): void {
    this.intervalMs = seconds * 1000;
    this.wake();
  }

  setWatching(watcher: unknown, watching: boolean): void {
    const before = this.watchers.size;
    this.watchers[watching ? 'add' : 'delete'](watcher);
    if (this.watchers.size === 0) {
      document.removeEventListener('visibilitychange', this.wake);
    } else if (before === 0) {
      document.addEventListener('visibilitychange', this.wake);
      this.wake();
    }
  }

  private readonly wake = (): void => {
    window.clearTimeout(this.timer);
    if (!this.polls || this.polling || this.watchers.size === 0 || document.hidden) return;
    this.polling = true;
    void this.refresh().then(() => {
      this.polling = false;
      // Each failed request is a line in the server's log.
      const hopeless = this.failure === 'missing' || this.failure === 'forbidden';
      this.timer = window.setTimeout(this.wake, hopeless ? 60_000 : this.intervalMs);
    });
  };

  async refresh(fresh = false): Promise<void> {
    try {
      this.accept(await this.backend.snapshot(fresh));
    } catch (error) {
      this.failure = error instanceof BackendError ? error.failure : 'unreachable';
      this.changed();
    }
  }

  accept(snapshot: Snapshot): void {
    const isFirst = this.snapshot === null;
    this.snapshot = snapshot;
    this.failure = null;
    this.record(snapshot);
    this.follow(snapshot, isFirst);
    if (this.isOutdated()) this.announcement = null;
    this.changed();
  }

  private record({ devices, time, stale }: Snapshot): void {
    for (const device of stale ? [] : devices) {
      const share = fullness(device);
      if (device.uuid === null || share === null) continue;
      const kept = (this.history.get(device.uuid) ?? []).filter(
        point => point.time < time && point.time >= time - HISTORY_SECONDS,
      );
      this.history.set(device.uuid, [...kept, { time, fullness: share }]);
    }
  }

  private follow({ holders, time }: Snapshot, isFirst: boolean): void {
    const ids = new Set(holders.map(holder => holder.id));
    for (const byHolder of [this.answers, this.expiries, this.colours, this.deferred]) {
      for (const id of byHolder.keys()) if (!ids.has(id)) byHolder.delete(id);
    }
    for (const { id, deferred, devices, changes } of holders) {
      const expiry = this.expiries.get(id);
      if (expiry && (changes ?? 0) > (expiry.changes ?? 0) && time >= expiry.notBefore)
        this.answers.delete(id);
      if (!this.colours.has(id) && Object.keys(devices).length > 0) {
        const taken = holders
          .filter(other => Object.keys(devices).some(uuid => uuid in other.devices))
          .map(other => this.colours.get(other.id));
        const uses = Array.from({ length: COLOURS }, (_, n) => taken.filter(c => c === n).length);
        this.colours.set(id, uses.indexOf(Math.min(...uses)));
      }
      if (deferred && deferred.time !== this.deferred.get(id)) {
        // An outcome from before this page was opened is no news.
        if (!isFirst || deferred.status === 'queued') this.answers.set(id, deferred);
        this.expiries.delete(id);
        this.expireAfterNextCell(id, time + READING_SECONDS);
        this.deferred.set(id, deferred.time);
      }
    }
  }
}
