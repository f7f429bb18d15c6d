import type { AnyModel } from '@anywidget/types';
import type { Backend } from './backend';
import type { Answer, Snapshot } from './types';

export type Model = AnyModel<{ _snapshot: Snapshot }>;

/** Requests to the widget's kernel, which answers between cells. */
export class CommBackend implements Backend {
  private readonly waiting = new Map<string, (reply: unknown) => void>();

  constructor(private readonly model: Model) {
    model.on('msg:custom', this.receive);
  }

  snapshot(fresh: boolean): Promise<Snapshot> {
    return this.request({ action: 'snapshot', body: { fresh } });
  }

  act(holder: string, action: string, body: object = {}): Promise<Answer> {
    return this.request({ holder, action, body });
  }

  /** Whether the kernel should send snapshots while cells run. */
  follow(on: boolean): Promise<Snapshot> {
    return this.request({ action: 'follow', body: { on } });
  }

  dispose(): void {
    this.model.off('msg:custom', this.receive);
  }

  private request<T>(request: object): Promise<T> {
    const id = Math.random().toString(36).slice(2); // other views of the widget hear the reply too
    return new Promise(resolve => {
      this.waiting.set(id, resolve as (reply: unknown) => void);
      this.model.send({ id, ...request });
    });
  }

  private readonly receive = ({ id, reply }: { id: string; reply: unknown }): void => {
    this.waiting.get(id)?.(reply);
    this.waiting.delete(id);
  };
}
