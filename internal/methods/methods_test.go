package methods

import (
	"context"
	"strings"
	"testing"
)

type (
	named     interface{ Name() string }
	StartArgs struct{}
	starter   interface {
		StartEngine(context.Context, StartArgs) error
	}
	stopper interface {
		StopEngine(context.Context, StartArgs) error
	}
	execer interface{ Exec() }
)

type plain struct{}

func (plain) Name() string { return "" }

type right struct{ plain }

func (right) StartEngine(context.Context, StartArgs) error { return nil }
func (right) Exit()                                        {}

type misspelt struct{ plain }

func (misspelt) StrtEngine() {}

type otherName struct{ plain }

func (otherName) Ignite(context.Context, StartArgs) error { return nil }

type wrongSignature struct{ plain }

func (wrongSignature) StartEngine(StartArgs) error { return nil }

type onPointer struct{ plain }

func (*onPointer) Exec() {}

type embedding struct{ named }

type holding struct {
	plain
	inner named
}

type complete struct {
	named
	starter
}

func TestCheck(t *testing.T) {
	for name, test := range map[string]struct {
		value named
		want  string // part of the error
	}{
		"no optional methods":     {plain{}, ""},
		"a right method":          {right{}, ""},
		"a misspelt name":         {misspelt{}, "StrtEngine, which would never be called: methods.starter needs StartEngine(context.Context, methods.StartArgs) error"},
		"another name":            {otherName{}, "Ignite"},
		"a wrong signature":       {wrongSignature{}, "StartEngine, which would never be called"},
		"a value for a pointer":   {onPointer{}, "pass a pointer"},
		"that pointer":            {&onPointer{}, ""},
		"an embedding wrapper":    {embedding{right{}}, "wraps methods.right and hides that it implements methods.starter"},
		"a wrapper with a field":  {&holding{inner: &onPointer{}}, "hides that it implements methods.execer"},
		"a wrapper of little":     {embedding{plain{}}, ""},
		"a wrapper of nothing":    {holding{}, ""},
		"a wrapper that forwards": {complete{right{}, right{}}, ""},
	} {
		err := Check(test.value, Of[starter](), Of[stopper](), Of[execer]())
		switch {
		case test.want == "" && err != nil:
			t.Errorf("%s: %v", name, err)
		case test.want != "" && (err == nil || !strings.Contains(err.Error(), test.want)):
			t.Errorf("%s: got %v, want %q", name, err, test.want)
		}
	}
}
