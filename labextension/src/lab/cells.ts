import type { JupyterFrontEnd } from '@jupyterlab/application';
import { NotebookActions, NotebookPanel } from '@jupyterlab/notebook';
import { formatMark } from '../format';
import type { Store } from '../store';
import type { CellRecord } from '../types';

const MARK = 'gpumem-mark';

export async function openAt(
  app: JupyterFrontEnd,
  path: string,
  cellId?: string,
  run = false,
): Promise<void> {
  const panel: unknown = await app.commands.execute('docmanager:open', { path });
  if (!cellId || !(panel instanceof NotebookPanel)) return;
  await panel.revealed;
  const index = panel.content.widgets.findIndex(cell => cell.model.id === cellId);
  if (index < 0) return;
  panel.content.activeCellIndex = index;
  await panel.content.scrollToItem(index, 'center');
  if (run) {
    panel.content.deselectAll();
    await NotebookActions.run(panel.content, panel.sessionContext);
  }
}

/** What each cell's latest run did to the memory. The marks are in the page, not in the model. */
export class Marks {
  private asked = '';
  private texts = new Map<string | null, string>();

  constructor(private readonly store: Store) {}

  update(panel: NotebookPanel | null, wanted: boolean): void {
    if (!panel) return;
    const kernelId = panel.sessionContext.session?.kernel?.id;
    const holder = this.store.snapshot?.holders.find(each => each.kernel_id === kernelId);
    const shown = wanted && holder?.actions.includes('history') && holder.bytes !== 0;
    const version = holder && shown ? `${holder.id} ${holder.changes}` : '';
    if (version === this.asked) return this.draw(panel);
    // Another kernel's marks must not show meanwhile.
    if (!holder || !shown || !this.asked.startsWith(`${holder.id} `)) this.show(panel, []);
    this.asked = version;
    if (!holder || !shown) return;
    void this.store.backend.query(holder.id, 'history').then(({ cells }) => {
      if (version === this.asked && cells) this.show(panel, cells);
    });
  }

  private show(panel: NotebookPanel, cells: CellRecord[]): void {
    // Parked memory still counts as the kernel's, so that cell has nothing to tell.
    const mark = ({ event, gpus }: CellRecord) => (event === 'park' ? '' : formatMark(gpus));
    this.texts = new Map(cells.map(cell => [cell.cell_id, mark(cell)]));
    this.draw(panel);
  }

  private draw(panel: NotebookPanel): void {
    for (const cell of panel.isDisposed ? [] : panel.content.widgets) {
      const text = this.texts.get(cell.model.id);
      const mark = cell.node.querySelector(`:scope > .${MARK}`);
      if (text && mark?.textContent === text) continue;
      mark?.remove();
      if (!text || cell.isPlaceholder()) continue;
      const title = 'GPU memory in this cell’s latest run';
      const fresh = document.createElement('span');
      cell.node.append(Object.assign(fresh, { className: MARK, textContent: text, title }));
    }
  }
}
