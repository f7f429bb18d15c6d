import { Notification } from '@jupyterlab/apputils';
import { Widget } from '@lumino/widgets';
import { render } from 'preact';
import { formatBytes, fullness } from '../format';
import type { Device, Holder, Snapshot } from '../types';

/** A GPU must fall this far below the threshold before it can be announced again. */
const HYSTERESIS = 0.05;

function isOn(holder: Holder, device: Device): boolean {
  return (device.uuid ?? '') in holder.devices;
}

/** The current notebook's GPU memory, in the status bar. */
export class StatusItem extends Widget {
  constructor(private readonly onClick: () => void) {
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
        onClick={this.onClick}
      >
        GPU: {formatBytes(holder.bytes)}
        {remark}
      </button>,
      this.node,
    );
  }
}

/** One notification each time that a GPU with a kernel of the user's fills up. */
export class Alerts {
  private readonly announced = new Set<string | null>();

  constructor(private readonly onShow: () => void) {}

  check({ devices, holders, stale }: Snapshot, threshold: number): void {
    for (const device of stale ? [] : devices) {
      const share = fullness(device) ?? 0;
      const ours = holders.some(holder => holder.kernel_id !== null && isOn(holder, device));
      if (share < threshold - HYSTERESIS) {
        this.announced.delete(device.uuid);
      } else if (ours && share >= threshold && !this.announced.has(device.uuid)) {
        this.announced.add(device.uuid);
        Notification.warning(
          `GPU ${device.index} is nearly full: ${formatBytes(device.free)} is free.`,
          { autoClose: 15_000, actions: [{ label: 'Show', callback: this.onShow }] },
        );
      }
    }
  }
}
