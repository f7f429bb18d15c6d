import type { JSX } from 'preact';
import { useContext, useState } from 'preact/hooks';
import { formatBytes } from '../format';
import type { Device } from '../types';
import { History, paintOf, StackedBar } from './charts';
import type { Section } from './layout';
import { sentence, ServicesContext } from './parts';
import { HolderRow } from './row';

export function SectionView({ section }: { section: Section }): JSX.Element {
  const { store } = useContext(ServicesContext);
  const { device, rows } = section;
  const [open, setOpen] = useState(true);
  const onNone = rows.every(({ holder }) => holder.bytes === 0);
  const rest = store.snapshot?.devices.length ? (onNone ? 'Not on a GPU' : 'Other') : 'Kernels';
  const title = device ? `GPU ${device.index}` : rest;
  return (
    <section class="gpumem-section" aria-label={title}>
      <h3>
        <button type="button" aria-expanded={open} onClick={() => setOpen(!open)}>
          <strong>{title}</strong>
          <span class="gpumem-model" title={device?.name}>
            {device?.name}
          </span>
          {device && device.utilization !== null && (
            <span class="gpumem-quiet">load {device.utilization}%</span>
          )}
        </button>
      </h3>
      {device && <Overview device={device} section={section} open={open} />}
      <ul hidden={!open}>
        {rows.map(row => (
          <HolderRow key={row.holder.id} row={row} device={device} />
        ))}
        {device && section.showsUnattributed && (
          <li class="gpumem-unattributed">
            <span class="gpumem-swatch gpumem-paint-nobody" />
            <span title="In use, but the driver lists no process for it">
              {device.shared ? 'System and unattributed' : 'Unattributed'}
            </span>
            <span class="gpumem-amount">{formatBytes(device.unattributed)}</span>
          </li>
        )}
      </ul>
    </section>
  );
}

function Overview(props: { device: Device; section: Section; open: boolean }): JSX.Element {
  const { store } = useContext(ServicesContext);
  const { device, section, open } = props;
  const uuid = device.uuid ?? '';
  if (device.error) return <p class="gpumem-notice gpumem-bad">{sentence(device.error)}</p>;
  // The snapshot's holders and not the section's rows, which may be held still.
  const segments = (store.snapshot?.holders ?? [])
    .map(({ id, name, devices }) => ({
      key: id,
      label: name,
      bytes: devices[uuid]?.bytes ?? 0,
      paint: paintOf(store.colours.get(id)),
    }))
    .sort((a, b) => b.bytes - a.bytes);
  const nobody = { key: 'nobody', label: 'unattributed', paint: 'gpumem-paint-nobody' };
  return (
    <div class="gpumem-overview">
      <StackedBar
        segments={[...segments, { ...nobody, bytes: device.unattributed ?? 0 }]}
        free={device.free ?? 0}
      />
      <p class="gpumem-totals">
        <span>
          <strong>{formatBytes(device.used)}</strong> of {formatBytes(device.total)}
        </span>
        <span class="gpumem-quiet">{formatBytes(device.free)} free</span>
      </p>
      {device.shared && <p class="gpumem-quiet">Memory shared with the system.</p>}
      {open && (section.rows.length > 0 || section.showsUnattributed) && (
        <History points={store.history.get(uuid) ?? []} />
      )}
    </div>
  );
}
