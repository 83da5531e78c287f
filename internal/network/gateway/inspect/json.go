package inspect

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"mime"
	"net/http"
	"strings"
	"unicode/utf8"

	"github.com/tidwall/gjson"
)

const (
	maxDepth = 128

	typeJSON = "application/json"
	typeForm = "application/x-www-form-urlencoded"
)

// mediaType returns the type of a request's body, or "" if it names none. No error quotes a header or a body,
// which must stay out of the log.
func mediaType(r *http.Request) (string, error) {
	values := r.Header.Values("Content-Type")
	name, parameters, err := mime.ParseMediaType(r.Header.Get("Content-Type"))
	switch {
	case len(values) > 1 || len(values) == 1 && err != nil:
		return "", errors.New("its Content-Type is not one valid type")
	case name != typeJSON && r.Header["Content-Encoding"] != nil:
		// A server that ignores the encoding could find fields in the compressed bytes.
		return "", errors.New("it has a Content-Encoding, which only " + typeJSON + " may")
	case name != typeJSON && name != typeForm:
		return name, nil
	}
	for key, value := range parameters {
		if key != "charset" || !strings.EqualFold(value, "utf-8") && !strings.EqualFold(value, "utf8") {
			return "", errors.New("its Content-Type has a parameter other than the charset UTF-8")
		}
	}
	return name, nil
}

var errDuplicateKey = errors.New("its JSON has a duplicate key")

// parseJSON accepts one value in UTF-8, in which no object has a key twice.
func parseJSON(data []byte) (gjson.Result, error) {
	if !utf8.Valid(data) || !json.Valid(data) {
		return gjson.Result{}, errors.New("it is not valid JSON in UTF-8")
	}
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.UseNumber()
	if err := checkValue(decoder, 0); err != nil {
		return gjson.Result{}, err
	}
	return gjson.ParseBytes(data), nil
}

func checkValue(decoder *json.Decoder, depth int) error {
	token, err := decoder.Token()
	opening, isNested := token.(json.Delim)
	if err != nil || !isNested {
		return err
	}
	if depth == maxDepth {
		return fmt.Errorf("its JSON is nested deeper than the limit of %d", maxDepth)
	}
	keys := map[json.Token]bool{}
	for decoder.More() {
		if opening == '{' {
			key, err := decoder.Token()
			if err != nil {
				return err
			}
			if keys[key] {
				return errDuplicateKey
			}
			keys[key] = true
		}
		if err := checkValue(decoder, depth+1); err != nil {
			return err
		}
	}
	_, err = decoder.Token()
	return err
}

// members returns an object whose keys a server acts on. They are in lower case, since some decoders ignore that.
func members(object gjson.Result) (all map[string]gjson.Result, err error) {
	if !object.IsObject() {
		return nil, errors.New("its JSON has something else where an object belongs")
	}
	all = map[string]gjson.Result{}
	object.ForEach(func(key, value gjson.Result) bool {
		name, _ := text(key)
		switch lower := strings.ToLower(name); {
		case !isPrintable(name):
			err = errors.New("a key of its JSON is not printable ASCII")
		case all[lower].Exists():
			err = errDuplicateKey
		case len(all) == MaxOperations:
			err = fmt.Errorf("its JSON has more than the limit of %d fields", MaxOperations)
		default:
			all[lower] = value
		}
		return err == nil
	})
	return all, err
}

// text returns a string's value. encoding/json is the stricter about half of a surrogate pair.
func text(value gjson.Result) (s string, ok bool) {
	ok = value.Type == gjson.String && json.Unmarshal([]byte(value.Raw), &s) == nil
	return s, ok
}

func isPrintable(s string) bool {
	return !strings.ContainsFunc(s, func(r rune) bool { return r <= ' ' || r > '~' })
}

// batch returns the elements of an array, or else the value alone.
func batch(value gjson.Result) (all []gjson.Result, err error) {
	if !value.IsArray() {
		return []gjson.Result{value}, nil
	}
	value.ForEach(func(_, element gjson.Result) bool {
		all = append(all, element)
		return len(all) <= MaxOperations
	})
	switch {
	case len(all) == 0:
		return nil, errors.New("it is an empty batch")
	case len(all) > MaxOperations:
		return nil, errTooMany
	}
	return all, nil
}

func jsonAnswer(status int, value any) *Answer {
	body, _ := json.Marshal(value) // It has only strings, numbers and JSON that has been checked.
	return &Answer{Status: status, ContentType: typeJSON, Body: append(body, '\n')}
}
