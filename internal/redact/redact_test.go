package redact

import (
	"strings"
	"testing"
)

func TestMessage(t *testing.T) {
	for _, c := range []struct {
		message string
		secrets []string
		want    string
	}{
		{"a sesame b", []string{"sesame\n", ""}, "a [redacted] b"},
		{"sesame-seed sesame", []string{"sesame", "sesame-seed"}, "[redacted] [redacted]"},
		{`key:"a\"<\nb"`, []string{"a\"<\nb"}, `key:"[redacted]"`},
		{`{"key":"a\u003cb"}`, []string{"a<b"}, `{"key":"[redacted]"}`},
		{strings.Repeat("x", 1020) + "sesame", []string{"sesame"}, strings.Repeat("x", 1020) + "[red..."},
		{"bad\xff", nil, "bad"},
		{"no such user: open sesame", []string{"open sesame\nsecond line"}, "no such user: [redacted]"},
		{"abcdef", []string{"abcd", "cdef"}, "[redacted]"},
		{"a " + strings.Repeat("x", 2<<20), []string{strings.Repeat("x", 1<<20)}, "a [redacted]..."},
	} {
		if got := Message(c.message, c.secrets); got != c.want {
			t.Errorf("Message(%q, %q) = %q, want %q", c.message, c.secrets, got, c.want)
		}
	}
}
