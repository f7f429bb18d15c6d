/** How a widget reaches the lab extension in its page. The two may be of different releases. */

import type { Host } from './actions';

const EVENT = 'jupyter-gpumem:own-way';

type OwnWay = NonNullable<Host['ownWay']>;

export function offerOwnWay(ownWay: OwnWay): void {
  document.addEventListener(EVENT, event =>
    (event as CustomEvent<(offered: OwnWay) => void>).detail(ownWay),
  );
}

export function offeredOwnWay(): OwnWay | undefined {
  let found: OwnWay | undefined;
  document.dispatchEvent(new CustomEvent(EVENT, { detail: (each: OwnWay) => (found = each) }));
  return found;
}
