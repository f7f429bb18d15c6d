import type { JupyterFrontEnd } from '@jupyterlab/application';
import { type ICommandPalette, InputDialog } from '@jupyterlab/apputils';
import type { Action, Holder } from '../types';
import type { Services } from '../view/parts';

export function addCommands(
  app: JupyterFrontEnd,
  palette: ICommandPalette | null,
  { store, actions, host }: Services,
  show: () => void,
): void {
  /** Each command opens the sidebar, where its outcome appears. */
  const add = (name: string, label: string, work?: () => Promise<unknown>): void => {
    const command = `gpumem:${name}`;
    app.commands.addCommand(command, {
      label,
      execute: async () => {
        show();
        await work?.();
      },
    });
    palette?.addItem({ command, category: 'GPU Memory' });
  };
  const onCurrent = (action: Action, work: (holder: Holder) => Promise<unknown>) => async () => {
    await store.refresh(true);
    const holder = store.snapshot?.holders.find(each => host.isCurrent(each));
    if (holder?.actions.includes(action)) return work(holder);
    const message = holder?.unavailable[action] ?? 'There is no current notebook with a kernel.';
    actions.announce({ status: 'refused', message });
  };

  add('show', 'Show GPU Memory');
  add('stop-strays', 'Stop Stray GPU Processes…', () => actions.stopStrays());
  add(
    'free',
    'Free This Notebook’s GPU Memory',
    onCurrent('free', holder => actions.free(holder)),
  );
  add(
    'limit',
    'Limit This Notebook’s GPU Memory…',
    onCurrent('limit', async holder => {
      const { value } = await InputDialog.getText({
        title: `Limit ${holder.name}`,
        placeholder: '70%, 8GB or off',
        text: holder.limit ?? '',
      });
      if (value) await actions.limit(holder, value);
    }),
  );
}
