import { type Backend, BackendError, type Failure } from './backend';
import { fullness } from './format';
import type { Answer, Snapshot } from './types';

const HISTORY_SECONDS = 300;
const COLOURS = 8;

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
    this.record(snapshot);
    this.follow(snapshot);
    this.snapshot = snapshot;
    this.failure = null;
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

  private follow({ holders }: Snapshot): void {
    const ids = new Set(holders.map(holder => holder.id));
    for (const byHolder of [this.answers, this.colours, this.deferred]) {
      for (const id of byHolder.keys()) if (!ids.has(id)) byHolder.delete(id);
    }
    for (const { id, deferred, devices } of holders) {
      if (!this.colours.has(id) && Object.keys(devices).length > 0) {
        const taken = holders
          .filter(other => Object.keys(devices).some(uuid => uuid in other.devices))
          .map(other => this.colours.get(other.id));
        const uses = Array.from({ length: COLOURS }, (_, n) => taken.filter(c => c === n).length);
        this.colours.set(id, uses.indexOf(Math.min(...uses)));
      }
      if (deferred && deferred.time !== this.deferred.get(id)) {
        // An outcome from before this page was opened is no news.
        if (this.snapshot || deferred.status === 'queued') this.answers.set(id, deferred);
        this.deferred.set(id, deferred.time);
      }
    }
  }
}
