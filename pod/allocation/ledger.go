package allocation

import (
	"context"
	"fmt"
	"maps"
	"path/filepath"

	"github.com/go-logr/logr"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit/internal/statefile"
)

type records = map[types.UID]record

// ledger is the state file: the records of the pods that have been asked to resize.
type ledger struct {
	rootDir string
	records records // nil until loaded
}

func (l *ledger) file() statefile.File[records] {
	return statefile.File[records]{Path: filepath.Join(l.rootDir, "nodekit", "allocations.json"), Version: 1}
}

// CheckStart returns the error that its state file would cause in [Manager.Run]. It changes nothing.
func (m *Manager) CheckStart(context.Context) error {
	if m.ledger.rootDir == "" {
		return nil
	}
	return m.ledger.file().Check()
}

func (l *ledger) load(ctx context.Context) (err error) {
	if l.records == nil && l.rootDir != "" {
		if l.records, err = l.file().Load(logr.FromContextOrDiscard(ctx)); err != nil {
			return fmt.Errorf("allocation: %w", err)
		}
	}
	if l.records == nil {
		l.records = records{}
	}
	return nil
}

func (l *ledger) put(ctx context.Context, uid types.UID, r record) error {
	return l.change(ctx, func(all records) { all[uid] = r })
}

func (l *ledger) remove(ctx context.Context, uid types.UID) error {
	if err := l.load(ctx); err != nil {
		return err
	}
	if _, saved := l.records[uid]; !saved {
		return nil
	}
	return l.change(ctx, func(all records) { delete(all, uid) })
}

// change has no effect if it fails.
func (l *ledger) change(ctx context.Context, edit func(records)) error {
	if err := l.load(ctx); err != nil {
		return err
	}
	next := maps.Clone(l.records)
	edit(next)
	if l.rootDir != "" {
		if err := l.file().Save(next); err != nil {
			return fmt.Errorf("saving the pod's resources: %w", err)
		}
	}
	l.records = next
	return nil
}
