package expand

import (
	"errors"
	"regexp"
	"strings"
	"testing"
)

func lookUp(name string) (string, bool) {
	value, ok := map[string]string{"A": "a", "EMPTY": "", "REF": "$(A)", "ü": "$$"}[name]
	return value, ok
}

var examples = map[string]string{
	"":                "",
	"plain":           "plain",
	"$(A)":            "a",
	"x$(A)$(A)y":      "xaay",
	"[$(EMPTY)]":      "[]",
	"$(REF)":          "$(A)",
	"$(ü)$ü":          "$$$ü",
	"$(B)":            "$(B)",
	"$$(A)":           "$(A)",
	"$$$(A)":          "$a",
	"$$$$(A)":         "$$(A)",
	"$A ${A} $":       "$A ${A} $",
	"$()":             "$()",
	"$(A":             "$(A",
	"$(A$$":           "$(A$",
	"$(B$$)":          "$(B$$)",
	"$($(A))":         "$($(A))",
	")$(A)) $(A\xff(": ")a) $(A\xff(",
}

func TestString(t *testing.T) {
	for text, want := range examples {
		if got, err := String(text, lookUp); got != want || err != nil {
			t.Errorf("String(%q) = %q, %v; want %q", text, got, err, want)
		}
	}
}

func TestLimit(t *testing.T) {
	half := strings.Repeat("x", Limit/2)
	large := func(string) (string, bool) { return half, true }
	if got, err := String("$(A)$(A)", large); len(got) != Limit || err != nil {
		t.Errorf("a result at the limit has %d bytes, and the error %v", len(got), err)
	}
	for _, text := range []string{"$(A)$(A).", half + half + "."} {
		if _, err := String(text, large); !errors.Is(err, ErrTooLarge) {
			t.Errorf("String(%.12q) returned the error %v", text, err)
		}
	}
}

// FuzzString compares String with the same grammar as a regular expression.
func FuzzString(f *testing.F) {
	for text := range examples {
		f.Add(text)
	}
	grammar := regexp.MustCompile(`\$\$|\$\([^)]*\)`)
	f.Fuzz(func(t *testing.T, text string) {
		want := grammar.ReplaceAllStringFunc(text, func(match string) string {
			if match == "$$" {
				return "$"
			}
			if value, ok := lookUp(match[2 : len(match)-1]); ok {
				return value
			}
			return match
		})
		if got, err := String(text, lookUp); got != want || err != nil {
			t.Errorf("String(%q) = %q, %v; want %q", text, got, err, want)
		}
		if got, err := String(strings.ReplaceAll(text, "$", "$$"), lookUp); got != text || err != nil {
			t.Errorf("%q, escaped, expands to %q, %v", text, got, err)
		}
	})
}
