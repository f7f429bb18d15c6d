/** The entry of `%gpumem watch`. It runs in any front end, so it imports nothing of JupyterLab. */

import { CommBackend, type Model } from './comm';
import { Store } from './store';
import type { Snapshot } from './types';
import { serverStore, showWatch } from './watch';

/** Until a kernel has answered, this may be an exported page, where no button can work. */
function withoutButtons(snapshot: Snapshot): Snapshot {
  const holders = snapshot.holders.map(holder => ({ ...holder, actions: [], unavailable: {} }));
  return { ...snapshot, holders };
}

async function show({ model, el }: { model: Model; el: HTMLElement }): Promise<() => void> {
  const first = model.get('_snapshot');
  const own = first.holders.find(holder => holder.current)?.id;
  const served = await serverStore(first.protocol, own);
  const comm: CommBackend = new CommBackend(model, () => void store.refresh());
  const store = served ?? new Store(comm, false);
  const pushed = (): void => store.accept(model.get('_snapshot'));
  comm.follow(!served);
  if (!served) {
    store.accept(withoutButtons(first));
    model.on('change:_snapshot', pushed);
    void store.refresh();
  }

  // Where the server can see the kernel, the lab extension shows the view in the widget's place.
  const remove = served && el.closest('.gpumem-live') ? undefined : showWatch(el, store, own);
  return () => {
    remove?.();
    model.off('change:_snapshot', pushed);
    if (!served) comm.follow(false);
    comm.dispose();
  };
}

export default { render: show };
