package criclient

import (
	"context"
	"errors"
	"fmt"
	"iter"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
)

// ErrPartialList ends a list of which some part was too large for the runtime
// to send. Every item yielded before it is true, but others may exist: the list
// must not be taken to show that anything is gone.
var ErrPartialList = errors.New("the list may be partial")

// errStopped unwinds a listing whose reader has left the loop.
var errStopped = errors.New("reader stopped")

// errIndivisible is a split's answer when its parts cannot cover the list.
var errIndivisible = errors.New("no smaller parts")

func indivisible() error { return errIndivisible }

// message is a pointer to the protobuf message T.
type message[T any] interface {
	*T
	proto.Message
}

// A listing is one pass of an iterator. It may take many calls, whose results
// overlap, and yields each item once.
type listing[T any, P message[T]] struct {
	id    func(*T) string
	yield func(*T, error) bool

	// Nearly every listing is one call and needs no set, so IDs are only
	// appended to yielded until the first refusal moves them to seen.
	yielded []string
	seen    map[string]struct{}

	gap error // why the list may be partial
}

// list returns an iterator that runs walk on a new listing for each pass.
func list[T any, P message[T]](what string, id func(P) string, walk func(*listing[T, P]) error) iter.Seq2[*T, error] {
	return func(yield func(*T, error) bool) {
		l := &listing[T, P]{id: func(item *T) string { return id(item) }, yield: yield}
		switch err := walk(l); {
		case errors.Is(err, errStopped):
		case err != nil:
			yield(nil, fmt.Errorf("listing %s: %w", what, err))
		case errors.Is(l.gap, ErrPartialList):
			yield(nil, fmt.Errorf("listing %s: %w", what, l.gap))
		case l.gap != nil:
			yield(nil, fmt.Errorf("listing %s: %w: %w", what, ErrPartialList, l.gap))
		}
	}
}

// fetch yields the items of one call. If the response is too large, it calls
// split to get the same items in smaller parts.
func (l *listing[T, P]) fetch(ctx context.Context, call listCall, split func() error) error {
	err := call.fetch(ctx, l.emit)
	if status.Code(err) != codes.ResourceExhausted {
		return err
	}
	if l.seen == nil {
		l.seen = make(map[string]struct{}, len(l.yielded))
		for _, id := range l.yielded {
			l.seen[id] = struct{}{}
		}
		l.yielded = nil
	}
	if splitErr := split(); !errors.Is(splitErr, errIndivisible) {
		return splitErr
	}
	l.noteGap(err)
	return nil
}

func (l *listing[T, P]) noteGap(cause error) {
	if l.gap == nil {
		l.gap = cause
	}
}

func (l *listing[T, P]) emit(encoded []byte) error {
	item := new(T)
	if err := proto.Unmarshal(encoded, P(item)); err != nil {
		return fmt.Errorf("malformed item: %w", err)
	}
	id := l.id(item)
	if l.seen == nil {
		l.yielded = append(l.yielded, id)
	} else if _, repeated := l.seen[id]; repeated {
		return nil
	} else {
		l.seen[id] = struct{}{}
	}
	if !l.yield(item, nil) {
		return errStopped
	}
	return nil
}

// fetchEach fetches one part for each sandbox ID. listErr is the error that
// came with the IDs: if they are only partial, so is this listing.
func (l *listing[T, P]) fetchEach(ctx context.Context, ids []string, listErr error, part func(sandboxID string) listCall) error {
	if errors.Is(listErr, ErrPartialList) {
		l.noteGap(listErr)
	} else if listErr != nil {
		return listErr
	}
	for _, id := range ids {
		// A sandbox may be removed between the two calls.
		if err := l.fetch(ctx, part(id), indivisible); err != nil && status.Code(err) != codes.NotFound {
			return err
		}
	}
	return nil
}

// collectIDs returns the distinct IDs of the items before the first error, and that error.
func collectIDs[T any](items iter.Seq2[*T, error], id func(*T) string) ([]string, error) {
	var ids []string
	seen := map[string]bool{"": true} // as a filter, the empty ID matches everything
	for item, err := range items {
		if err != nil {
			return ids, err
		}
		if id := id(item); !seen[id] {
			seen[id] = true
			ids = append(ids, id)
		}
	}
	return ids, nil
}
