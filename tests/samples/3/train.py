import model

print(model.WIDTH)
