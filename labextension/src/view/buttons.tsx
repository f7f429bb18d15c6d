import type { JSX } from 'preact';
import { useContext, useLayoutEffect, useRef, useState } from 'preact/hooks';
import { formatDuration } from '../format';
import type { Action, Device, Holder } from '../types';
import type { Row } from './layout';
import { Menu } from './menu';
import { Button, ServicesContext } from './parts';

const IDLE = '30 min';

interface ButtonsProps {
  row: Row;
  device: Device | null;
  onLimit: () => void;
}

/** A row's common actions as buttons, and the rest in a menu. */
export function RowButtons({ row: { holder, gone }, device, onLimit }: ButtonsProps): JSX.Element {
  const { store, actions } = useContext(ServicesContext);
  const hasGpus = store.snapshot?.devices.length !== 0;
  const obstacle = gone ? 'it is gone' : store.failure ? 'there is no answer' : undefined;
  const offer = (action: Action, text: string, onClick: () => unknown, applies = true) => {
    const offered = holder.actions.includes(action);
    // Of what a holder cannot do, only a managed kernel's is worth a button that says why.
    if (!applies || !(offered || (holder.unavailable[action] && holder.kernel_id))) return [];
    return [{ text, onClick, unavailable: offered ? obstacle : holder.unavailable[action] }];
  };
  const idle = holder.idle_park_seconds;
  const parked = holder.parked_bytes > 0;
  const canPark = !!holder.devices[device?.uuid ?? '']?.allocated && holder.state !== 'working';
  const park = () => actions.park(holder, 'park');
  const common = [
    ...offer(
      'free',
      'Free',
      () => actions.free(holder),
      hasGpus && (!!device || holder.bytes === null),
    ),
    ...offer('park', 'Park', park, canPark && !parked),
    ...offer('unpark', 'Unpark', () => actions.park(holder, 'unpark'), parked),
    ...offer('stop', 'Stop', () => actions.end(holder, 'stop')),
  ];
  const rest = [
    ...offer('limit', 'Limit…', onLimit, hasGpus),
    ...(store.snapshot?.menu ?? []).flatMap(command =>
      offer(command.name, command.label, () => actions.choose(holder, command)),
    ),
    ...offer('restart', 'Restart…', () => actions.end(holder, 'restart')),
    ...offer('park', 'Park the rest', park, canPark && parked),
    ...offer(
      'park',
      `Park when idle for ${idle ? formatDuration(idle) : IDLE}`,
      () => actions.parkWhenIdle(holder, idle ? 'off' : IDLE),
      hasGpus,
    ).map(item => ({ ...item, checked: idle !== null })),
  ];
  return (
    <div class="gpumem-buttons">
      {common.map(({ text, ...props }) => (
        <Button
          key={text === 'Unpark' ? 'Park' : text} // so that the focus stays on it
          label={`${text}: ${holder.name}`}
          danger={text === 'Stop'}
          {...props}
        >
          {text}
        </Button>
      ))}
      {rest.length > 0 && <Menu label={`More: ${holder.name}`} items={rest} />}
      {holder.limit && <span class="gpumem-limit gpumem-quiet">limit {holder.limit}</span>}
    </div>
  );
}

export function LimitEditor({
  holder,
  onClose,
}: {
  holder: Holder;
  onClose: () => void;
}): JSX.Element {
  const { actions } = useContext(ServicesContext);
  const [text, setText] = useState(holder.limit ?? '');
  const input = useRef<HTMLInputElement>(null);
  useLayoutEffect(() => {
    input.current?.focus();
    input.current?.select();
  }, []);

  const submit = async (): Promise<void> => {
    if ((await actions.limit(holder, text)).status !== 'refused') onClose();
  };
  // Not a form: inside a cell, JupyterLab keeps Enter from submitting one.
  const onKeyDown = (event: KeyboardEvent): void => {
    if (event.key !== 'Enter' && event.key !== 'Escape') return;
    event.preventDefault();
    event.stopPropagation();
    if (event.key === 'Enter') void submit();
    else onClose();
  };
  return (
    <div class="gpumem-editor">
      <input
        ref={input}
        aria-label={`Limit for ${holder.name}`}
        placeholder="70%, 8GB or off"
        value={text}
        onInput={event => setText(event.currentTarget.value)}
        onKeyDown={onKeyDown}
      />
      <Button onClick={submit}>Set</Button>
      <Button onClick={onClose}>Cancel</Button>
    </div>
  );
}
