import { Notification } from '@jupyterlab/apputils';
import { Widget } from '@lumino/widgets';
import { render } from 'preact';
import type { Actions } from '../actions';
import { sentence } from '../view/parts';
import { formatBytes, fullness, remedyLabel } from '../format';
import type { Device, Holder, Snapshot } from '../types';

/** A GPU must fall this far below the threshold before it can be announced again. */
const HYSTERESIS = 0.05;

function isOn(holder: Holder, device: Device): boolean {
  return (device.uuid ?? '') in holder.devices;
}

/** The current notebook's GPU memory, in the status bar. */
export class StatusItem extends Widget {
  constructor(private readonly onClick: (holder: Holder) => void) {
    super();
    this.addClass('gpumem-status');
  }

  display(snapshot: Snapshot, holder: Holder, outdated: boolean, threshold: number): void {
    const devices = snapshot.devices.filter(device => isOn(holder, device));
    const nearlyFull = devices.some(device => {
      const { allocated, limit } = holder.devices[device.uuid ?? ''] ?? {};
      return Math.max(fullness(device) ?? 0, limit ? (allocated ?? 0) / limit : 0) >= threshold;
    });
    const gpus = devices.map(device => `GPU ${device.index}: ${formatBytes(device.free)} free.`);
    const remark = outdated ? ' (stale)' : nearlyFull ? ' (nearly full)' : '';
    this.toggleClass('gpumem-nearly-full', nearlyFull && !outdated);
    render(
      <button
        type="button"
        title={[`GPU memory of ${holder.name}.`, ...gpus].join(' ')}
        onClick={() => this.onClick(holder)}
      >
        GPU: {formatBytes(holder.bytes)}
        {remark}
      </button>,
      this.node,
    );
  }
}

/** One notification for each out-of-memory error, and each time that a GPU in use fills up. */
export class Alerts {
  /** The notifications' ids, by GPU and by holder. */
  private readonly full = new Map<string | null, string>();
  private readonly failed = new Map<string, { time: number; id?: string }>();
  private started = false;

  constructor(
    private readonly actions: Actions,
    private readonly onShow: (holder?: Holder) => void,
  ) {}

  check(snapshot: Snapshot, threshold: number): void {
    this.checkFailures(snapshot);
    const { devices, holders, stale } = snapshot;
    for (const device of stale ? [] : devices) {
      const share = fullness(device) ?? 0;
      const ours = holders.filter(holder => holder.kernel_id !== null && isOn(holder, device));
      if (share < threshold - HYSTERESIS) {
        this.full.delete(device.uuid);
      } else if (ours.some(holder => holder.failure)) {
        // The error's own notification says more.
        const id = this.full.get(device.uuid);
        if (id) Notification.dismiss(id);
        this.full.set(device.uuid, '');
      } else if (ours.length > 0 && share >= threshold && !this.full.has(device.uuid)) {
        const message = `GPU ${device.index} is nearly full: ${formatBytes(device.free)} is free.`;
        const actions = [{ label: 'Show', callback: () => this.onShow(ours[0]) }];
        this.full.set(device.uuid, Notification.warning(message, { autoClose: 15_000, actions }));
      }
    }
  }

  private checkFailures({ holders }: Snapshot): void {
    for (const [holderId, { time, id }] of this.failed) {
      if (holders.find(each => each.id === holderId)?.failure?.time === time) continue;
      if (id) Notification.dismiss(id); // its remedies are out of date
      this.failed.delete(holderId);
    }
    for (const holder of holders) {
      if (!holder.failure || this.failed.has(holder.id)) continue;
      // An error from before this page was opened shows on its row only.
      const id = this.started ? this.announce(holder) : undefined;
      this.failed.set(holder.id, { time: holder.failure.time, id });
    }
    this.started = true;
  }

  private announce(holder: Holder): string {
    const causes = holder.failure?.causes ?? [];
    const buttons = causes
      .filter(cause => this.actions.target(holder, cause))
      .slice(0, 2)
      .map(cause => ({
        label: remedyLabel(cause),
        caption: cause.remedy,
        callback: () => {
          this.onShow(this.actions.target(holder, cause));
          void this.actions.apply(holder, cause);
        },
      }));
    // JupyterLab cuts a message at 140 characters, so the rest is left to the row.
    const reason = causes[0]?.summary.replaceAll('`', '');
    return Notification.error(
      `${holder.name} ran out of GPU memory. ${reason ? sentence(reason) : ''}`,
      {
        autoClose: 30_000,
        actions: [...buttons, { label: 'Show', callback: () => this.onShow(holder) }],
      },
    );
  }
}
