"""Operations on a whole model, of transformers or not."""
