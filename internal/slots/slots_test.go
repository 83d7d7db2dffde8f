package slots

import (
	"slices"
	"testing"

	"pgregory.net/rapid"
)

func isGranted(t *Ticket) bool {
	select {
	case <-t.Granted():
		return true
	default:
		return false
	}
}

// The model is a list in the order of arrival, which is searched at each grant.
func TestSlotsGoByPriorityAndThenByArrival(t *testing.T) {
	type modelled struct {
		*Ticket
		priority      int
		granted, left bool
	}
	rapid.Check(t, func(t *rapid.T) {
		limit := rapid.IntRange(1, 3).Draw(t, "limit")
		q := NewQueue(limit)
		var all []*modelled
		having := func(granted bool) []*modelled {
			return slices.DeleteFunc(slices.Clone(all), func(m *modelled) bool { return m.left || m.granted != granted })
		}
		grantNext := func() {
			if line := having(false); len(line) > 0 {
				slices.MaxFunc(line, func(a, b *modelled) int { return a.priority - b.priority }).granted = true
			}
		}
		priorities := rapid.IntRange(-1, 2)
		pick := func(t *rapid.T) *modelled {
			if len(all) == 0 {
				t.Skip("no ticket yet")
			}
			return all[rapid.IntRange(0, len(all)-1).Draw(t, "ticket")]
		}
		t.Repeat(map[string]func(*rapid.T){
			"join": func(t *rapid.T) {
				priority := priorities.Draw(t, "priority")
				all = append(all, &modelled{Ticket: q.Join(priority), priority: priority})
			},
			"take": func(*rapid.T) { all = append(all, &modelled{Ticket: q.Take(), granted: true}) },
			"raise": func(t *rapid.T) {
				m, priority := pick(t), priorities.Draw(t, "priority")
				m.Raise(priority)
				m.priority = max(m.priority, priority)
			},
			"leave": func(t *rapid.T) {
				m := pick(t)
				m.Leave()
				m.left = true
			},
			"extra": func(*rapid.T) {
				q.GrantExtra()
				grantNext()
			},
			"": func(t *rapid.T) {
				if len(having(true)) < limit {
					grantNext()
				}
				for i, m := range all {
					if isGranted(m.Ticket) != m.granted {
						t.Fatalf("ticket %d: granted is %t", i, !m.granted)
					}
				}
				if got, want := q.Waiting(), len(having(false)); got != want {
					t.Fatalf("%d wait, want %d", got, want)
				}
			},
		})
	})
}
