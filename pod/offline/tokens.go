package offline

import (
	"encoding/base64"
	"encoding/json"
	"io"
	"net/http"
	"strings"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/scheme"
)

const (
	// replayedTokenSeconds is the life that a saved token is said to have, however long it has
	// left. Its client thus asks again soon, and gets a new one once the API server is back.
	replayedTokenSeconds = 30
	// tokenMargin is how much longer than a new token an old one must last, to be kept in its place.
	tokenMargin = 30 * 24 * time.Hour
	// maxTokenLag is how much older it may be. The key that signed it may be retired.
	maxTokenLag = 7 * 24 * time.Hour
)

// tokenKey tells apart the tokens of one pod.
type tokenKey struct {
	Audience string `json:"audience,omitempty"`
	Seconds  int64  `json:"seconds"`
}

type savedToken struct {
	tokenKey
	Token   string      `json:"token"`
	Expires metav1.Time `json:"expires"`
}

// tokenQueryOf reports false unless the token is of the kind that pods and their volumes get.
func tokenQueryOf(request *http.Request) (query, bool) {
	if request.GetBody == nil {
		return query{}, false
	}
	reader, err := request.GetBody()
	if err != nil {
		return query{}, false
	}
	defer reader.Close()
	body, err := io.ReadAll(reader)
	if err != nil {
		return query{}, false
	}
	var sent authenticationv1.TokenRequest
	if err := runtime.DecodeInto(scheme.Codecs.UniversalDeserializer(), body, &sent); err != nil {
		return query{}, false
	}
	spec := sent.Spec
	if spec.BoundObjectRef == nil || spec.ExpirationSeconds == nil || len(spec.Audiences) > 1 {
		return query{}, false
	}
	key := tokenKey{Audience: strings.Join(spec.Audiences, ""), Seconds: *spec.ExpirationSeconds}
	return query{verb: verbToken, pod: spec.BoundObjectRef.UID, token: key}, true
}

func (c *Cache) learnToken(q query, issued authenticationv1.TokenRequestStatus) {
	c.mu.Lock()
	defer c.mu.Unlock()
	e := c.entries[q.pod]
	if e == nil || issued.Token == "" {
		return
	}
	put(&e.renewed, q.token, true)
	// The token that nearly every pod has is renewed each hour, but is good for a year.
	saved := expiryOf(e.tokens[q.token].Token)
	if saved.After(issued.ExpirationTimestamp.Add(tokenMargin)) && expiryOf(issued.Token).Sub(saved) < maxTokenLag {
		return
	}
	put(&e.tokens, q.token, savedToken{q.token, issued.Token, issued.ExpirationTimestamp})
	c.touch(e)
}

// expiryOf returns a JWT's own claim, or zero.
func expiryOf(token string) time.Time {
	parts := strings.Split(token, ".")
	if len(parts) != 3 {
		return time.Time{}
	}
	var claims struct {
		Expiry int64 `json:"exp"`
	}
	payload, err := base64.RawURLEncoding.DecodeString(parts[1])
	if err != nil || json.Unmarshal(payload, &claims) != nil {
		return time.Time{}
	}
	return time.Unix(claims.Expiry, 0)
}

func (t savedToken) answer() *authenticationv1.TokenRequest {
	return &authenticationv1.TokenRequest{
		Spec:   authenticationv1.TokenRequestSpec{ExpirationSeconds: new(int64(replayedTokenSeconds))},
		Status: authenticationv1.TokenRequestStatus{Token: t.Token, ExpirationTimestamp: t.Expires},
	}
}
